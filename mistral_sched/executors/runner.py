"""Runs captured jobs on threads, and keeps their captures alive until the store has the outcome."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from mistral_sched import envelope
from mistral_sched.clock import StoreClock
from mistral_sched.errors import StoreUnavailable
from mistral_sched.executors.recorder import Recorder
from mistral_sched.executors.renewer import Renewer
from mistral_sched.executors.run import Outcome, Run, active_run
from mistral_sched.executors.timeouts import Timeouts
from mistral_sched.executors.workers import Workers
from mistral_sched.invocation import Invoker, Raised
from mistral_sched.listeners import Attempt
from mistral_sched.programs import PROGRAM_HEADER
from mistral_sched.records import Capture, Failure, Standing
from mistral_sched.settings import Settings
from mistral_sched.stores import uncommitted
from mistral_sched.stores.base import JobTable

if TYPE_CHECKING:
    from mistral_sched.schedulers.base import Scheduler

LOG = logging.getLogger(__name__)

_PREFETCH = 0.05
"""Beyond a job for each worker, capture as many as will start in this many seconds."""
_MAX_QUEUED = 1.0
"""A job that waits longer than this for a worker is given back."""
_LEFT_OPEN = (
    "scheduled or changed jobs in a transaction that it left open, which is now rolled back; "
    "commit the session before the job returns"
)


class Runner:
    def __init__(
        self,
        scheduler: Scheduler,
        table: JobTable,
        clock: StoreClock,
        invoker: Invoker,
        settings: Settings,
        workers: int,
    ) -> None:
        self.on_room: Callable[[], None] = lambda: None
        """Called when `room()` may have grown, if it was last found to be nil."""
        self.on_recorded: list[Callable[[Sequence[Run]], None]] = []
        """Each is called with the runs that have left this runner's hands."""

        self.tally = Counter[str]()
        """How many attempts have ended as "done" and as "failed"."""

        self.lateness = deque[float](maxlen=1000)
        """Of the latest jobs to start."""
        self.audience = scheduler._audience

        self._tick = scheduler._recurring.tick
        self._size = workers
        self._table = table
        self._host = (scheduler, table.complete_in)
        self._store_clock = clock
        self._clock = clock.local
        self._invoker = invoker
        self._settings = settings
        self._start_within = min(settings.captured_job_timeout, settings.engine_timeout) / 2

        self._changed = threading.Condition()
        self._held: dict[str, Run] = {}
        self._unfinished: set[Run] = set()
        self._stuck: set[Run] = set()  # timed out, with threads that have not returned
        self._standing: Standing | None = None  # the legacy scheduler's engines have none
        self._closed = False
        self._room_wanted = False
        self._duration = _MAX_QUEUED  # of a typical job; assume the worst until one has run

        self.workers = Workers(workers, self._work)
        self.recorder = Recorder(table, self._clock, settings.batch_size, self._recorded)
        self.renewer = Renewer(self, table, self._clock, settings)
        self.timeouts = Timeouts(self._clock, self._time_out)
        self.loops = (self.timeouts, self.recorder, self.renewer)

    def start(self) -> None:
        self.workers.start()
        for loop in self.loops:
            loop.start()

    # Taking jobs.

    def stand(self, standing: Standing) -> None:
        self._standing = standing
        self._offer_room()

    def room(self) -> int:
        if room := self._room():
            return room
        self._room_wanted = True
        return self._room()  # again, for a job that finished before the flag was up

    def _room(self) -> int:
        workers, batch = self._size, self._settings.batch_size
        if self._stuck:  # each has a stand-in, up to as many as there are workers
            workers = min(workers, 2 * workers - len(self._stuck))
        if self._closed or len(self._held) >= workers + 4 * batch:  # outcomes are backing up
            return 0
        if self._standing and self._clock.monotonic() > self._standing.until:
            return 0
        quick = self._duration < _MAX_QUEUED
        prefetch = min(int(workers * _PREFETCH / self._duration), 2 * batch) if quick else 0
        room = workers + prefetch - len(self._unfinished)
        # While the workers have plenty, wait until there is room for a worthwhile batch.
        return min(room, batch) if 2 * room > prefetch else 0

    def holds(self, job_id: str) -> bool:
        return job_id in self._held

    def hold(
        self, captures: Sequence[Capture], asked_at: float, *, stored: bool = True
    ) -> list[Run]:
        """Take charge of captures that were asked for at the monotonic time `asked_at`."""
        runs = [Run(capture, asked_at, stored) for capture in captures]
        with self._changed:
            self._held.update({run.capture.id: run for run in runs})
            self._unfinished.update(runs)
        return runs

    def submit(self, runs: Sequence[Run]) -> None:
        self.workers.submit(runs)
        if self._closed:
            self._give_back_queue()

    def held(self) -> list[Run]:
        """The captures that are still ours, as far as we know."""
        with self._changed:
            return [run for run in self._held.values() if run.stored and not run.lost]

    def forget(self, runs: Sequence[Run]) -> None:
        with self._changed:
            for run in runs:
                if self._held.get(run.capture.id) is run:
                    del self._held[run.capture.id]
            self._changed.notify_all()

    def lose(self, runs: Sequence[Run]) -> None:
        """These captures are another engine's now, or are about to be.

        We hold them until they end, so that no job that comes back here meets its former self.
        """
        for run in runs:
            run.should_stop = run.lost = True
            if run in self._unfinished:
                LOG.warning("Job %s was taken from this engine, and may run twice", run.capture.id)

    def give_back_stale(self) -> None:
        """When quick jobs give way to slow ones, what was prefetched must not stay captured."""
        oldest = self.workers.oldest()
        if oldest and self._clock.monotonic() - oldest.arrived_at > _MAX_QUEUED:
            self._duration = _MAX_QUEUED
            if len(self._unfinished) > self._size:
                self._give_back_queue()

    def _give_back_queue(self) -> None:
        while run := self.workers.take():
            self._finish(run, self._clock.monotonic())

    # Running them.

    def run_here(self, run: Run) -> None:
        """In place of `submit`, for a thread that somebody else's pool lends us."""
        try:
            self._work(run)
        except BaseException:
            self.cancel([run])  # its capture will lapse, as in a crash
            raise

    def _work(self, run: Run) -> None:
        capture, clock = run.capture, self._clock
        while (early := capture.run_at - self._store_clock.earliest()) > 0 and early < _MAX_QUEUED:
            clock.sleep(early)
        started_at = clock.monotonic()
        # After a freeze or an outage, another engine may have the job by now.
        stale = started_at - run.confirmed_at > self._start_within
        if standing := self._standing:
            stale = stale or started_at > standing.until or capture.owner != standing.owner
        if run.cancelled:
            run.outcome = Outcome.DONE
        decided = run.outcome is not Outcome.UNSTARTED
        if decided or early > 0 or stale or run.should_stop or self._closed:
            self._finish(run, started_at)
            return

        controls = run.controls
        if controls.recurrence:
            outcome = self._tick(capture, controls)
        else:
            self.lateness.append(-early)
            outcome = contextvars.copy_context().run(self._in_own_context, run, -early)
        finished_at = clock.monotonic()
        self._duration += (finished_at - started_at + 1e-6 - self._duration) / 8
        if run in self._stuck:
            self._set_stuck(run, stuck=False)
            return
        run.outcome = outcome
        self._finish(run, finished_at)

    def _in_own_context(self, run: Run, lateness: float) -> Outcome | Failure:
        uncommitted.watch()
        outcome = self._watched(run, lateness) if self.audience.listeners else self._attempt(run)
        # After the listeners, which may be what commits.
        if not (sessions := uncommitted.left_open()):
            return outcome
        LOG.warning("Job %s (%r) %s", run.capture.id, run.capture.call.func_name, _LEFT_OPEN)
        for session in sessions:
            with contextlib.suppress(Exception):  # a broken connection holds no locks
                session.rollback()
        done = outcome is Outcome.DONE and not run.told_to_stop
        return self._failed(run, Failure(f"the job {_LEFT_OPEN}")) if done else outcome

    def _watched(self, run: Run, lateness: float) -> Outcome | Failure:
        capture, call = run.capture, run.capture.call
        headers = envelope.headers_in(call.context)
        headers.pop(PROGRAM_HEADER, None)
        queue = run.controls.queue
        attempt = Attempt(capture.id, call.func_name, queue, capture.attempt, lateness, headers)
        with self.audience.around(attempt):
            began = self._clock.monotonic()
            outcome = self._attempt(run)
            attempt.duration = self._clock.monotonic() - began
            attempt.outcome = run.ending(outcome)
            attempt.error = outcome.error if isinstance(outcome, Failure) else None
        return outcome

    def _attempt(self, run: Run) -> Outcome | Failure:
        capture = run.capture
        failure: Failure | None
        if capture.crashes > self._settings.max_deliveries:
            failure = Failure(
                f"its engine died or stalled {capture.crashes} times while running it "
                f"(max_deliveries is {self._settings.max_deliveries})",
                started=False,
            )
        else:
            if timeout := run.controls.timeout:
                self.timeouts.watch(run, timeout)
            token = active_run.set((run, self._host))
            failure = self._invoker.invoke(capture.call)
            active_run.reset(token)
            if timeout:
                self.timeouts.unwatch(run)
        if run.timed_out:
            return run.outcome
        if run.told_to_stop:  # if it has committed a complete(), a release will find nothing
            return Outcome.DONE if run.cancelled else Outcome.INTERRUPTED
        if failure is None:
            return Outcome.DONE
        if isinstance(failure, Raised) and self._lost_a_conflict(run, failure.exception):
            LOG.info("Job %s could not complete because of a conflict, and runs again", capture.id)
            return Outcome.INTERRUPTED
        return self._failed(run, Failure(*failure))

    def _lost_a_conflict(self, run: Run, error: BaseException) -> bool:
        """A renewal may abort the transaction that completes a job. That is not the job's fault."""
        capture = run.capture
        repeats = capture.attempt - 1 - capture.failures - capture.crashes
        if not run.completing or repeats >= self._settings.max_deliveries:
            return False
        return self._table.is_conflict(error) or (
            isinstance(error, StoreUnavailable) and not run.completed
        )

    def _failed(self, run: Run, failure: Failure) -> Failure:
        job_id, name, retry = run.capture.id, run.capture.call.func_name, run.controls.retry
        wait = retry.wait_after(run.capture.failures + 1) if retry and failure.started else None
        if wait is None or run.cancelled:
            LOG.error("Job %s (%r) failed: %s", job_id, name, failure.error)
            return failure
        LOG.warning("Job %s (%r) will be retried in %.3g s: %s", job_id, name, wait, failure.error)
        return failure._replace(retry_at=self._store_clock.latest() + wait)

    def _time_out(self, run: Run) -> None:
        """A thread cannot be killed, so the attempt ends without it."""
        run.timed_out = run.should_stop = True
        run.outcome = self._failed(run, Failure(f"timed out after {run.controls.timeout:g} s"))
        if run.controls.serial:
            LOG.warning("Job %s keeps its key, and its worker, until it returns", run.capture.id)
        else:
            self._set_stuck(run, stuck=True)
            self._finish(run, self._clock.monotonic())

    def _set_stuck(self, run: Run, *, stuck: bool) -> None:
        with self._changed:
            (self._stuck.add if stuck else self._stuck.discard)(run)
            count = len(self._stuck)
            self.workers.resize(self._size + min(count, self._size))
        if stuck and count > self._size:
            LOG.error(
                "%d timed-out jobs have not returned, and only %d workers are left. Make them "
                "heed should_stop, or restart this process",
                count,
                2 * self._size - count,
            )
        self._offer_room()

    def _finish(self, run: Run, now: float) -> None:
        run.finished_at = now
        self._unfinished.discard(run)
        self.recorder.add(run)
        self._offer_room()

    def _recorded(self, runs: Sequence[Run]) -> None:
        self.forget(runs)
        outcomes = [run.outcome for run in runs]
        done = outcomes.count(Outcome.DONE)
        failed = sum(isinstance(o, Failure) for o in outcomes) if done < len(outcomes) else 0
        self.tally.update(done=done, failed=failed)
        for callback in self.on_recorded:
            callback(runs)
        self._offer_room()

    def _offer_room(self) -> None:
        if self._room_wanted and self._room():
            self._room_wanted = False
            self.on_room()

    def cancel(self, runs: Sequence[Run]) -> None:
        """Drop runs without recording them."""
        self._unfinished.difference_update(runs)
        self.forget(runs)
        self._offer_room()

    # Stopping.

    @property
    def busy(self) -> int:
        """How many jobs are running, or about to."""
        return len(self._unfinished)

    @property
    def stalled(self) -> bool:
        """Whether every worker is held by a job that has timed out."""
        stuck = len(self._stuck)
        serial = sum(run.timed_out for run in list(self._unfinished))  # these get no stand-in
        return stuck + serial >= self._size + min(stuck, self._size)

    def trouble(self) -> str | None:
        stuck = len(self._stuck)
        if stuck <= self._size and self.stalled:
            return "every worker is held by a timed-out job that has not returned"
        return f"{stuck} timed-out jobs have not returned" if stuck > self._size else None

    def owns_this_thread(self) -> bool:
        active = active_run.get()
        return active is not None and active[1] is self._host

    def close(self) -> None:
        """Start no more jobs, and give back those that wait for a worker."""
        self._closed = True
        self._give_back_queue()

    def interrupt(self) -> None:
        for run in self.held():
            run.should_stop = True

    def drain(self) -> None:
        """Wait for the running jobs however long they take, then briefly for the store."""
        with self._changed:
            while self._unfinished:
                self._changed.wait(0.1)
            if not self._changed.wait_for(lambda: not self._held, self._settings.store_timeout):
                LOG.warning("%d jobs were not recorded, and may run again", len(self._held))
        self.workers.stop()
        for loop in self.loops:  # renewal stops last
            loop.stop()
            loop.join()
