"""Runs captured jobs on threads, and keeps their captures alive until the store has the outcome."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from mistral_sched.clock import StoreClock
from mistral_sched.executors.recorder import Recorder
from mistral_sched.executors.renewer import Renewer
from mistral_sched.executors.run import Outcome, Run, active_run
from mistral_sched.executors.workers import Workers
from mistral_sched.invocation import Invoker
from mistral_sched.records import Capture, Failure
from mistral_sched.settings import Settings
from mistral_sched.stores.base import JobTable

if TYPE_CHECKING:
    from mistral_sched.schedulers.base import Scheduler

LOG = logging.getLogger(__name__)

_PREFETCH = 0.05
"""Beyond a job for each worker, capture as many as will start in this many seconds."""
_MAX_QUEUED = 1.0
"""A job that waits longer than this for a worker is given back."""


class Runner:
    def __init__(
        self,
        scheduler: Scheduler,
        table: JobTable,
        clock: StoreClock,
        invoker: Invoker,
        settings: Settings,
    ) -> None:
        self.on_room: Callable[[], None] = lambda: None
        """Called when `room()` may have grown, if it was last found to be nil."""
        self.on_recorded: Callable[[Sequence[Run]], None] = lambda _: None
        """Called with the runs that have left this runner's hands."""

        self._host = (scheduler, table.complete_in)
        self._store_clock = clock
        self._clock = clock.local
        self._invoker = invoker
        self._settings = settings
        self._start_within = min(settings.captured_job_timeout, settings.engine_timeout) / 2

        self._changed = threading.Condition()
        self._held: dict[str, Run] = {}
        self._unfinished: set[Run] = set()
        self._closed = False
        self._room_wanted = False
        self._duration = _MAX_QUEUED  # of a typical job; assume the worst until one has run

        self.workers = Workers(settings.in_memory_workers, self._work)
        self.recorder = Recorder(table, self._clock, settings.batch_size, self._recorded)
        self.renewer = Renewer(self, table, self._clock, settings)

    def start(self) -> None:
        self.workers.start()
        self.recorder.start()
        self.renewer.start()

    # Taking jobs.

    def room(self) -> int:
        if room := self._room():
            return room
        self._room_wanted = True
        return self._room()  # again, for a job that finished before the flag was up

    def _room(self) -> int:
        workers, batch = self._settings.in_memory_workers, self._settings.batch_size
        if self._closed or len(self._held) >= workers + 4 * batch:  # outcomes are backing up
            return 0
        quick = self._duration < _MAX_QUEUED
        prefetch = min(int(workers * _PREFETCH / self._duration), 2 * batch) if quick else 0
        room = workers + prefetch - len(self._unfinished)
        # While the workers have plenty, wait until there is room for a worthwhile batch.
        return min(room, batch) if 2 * room > prefetch else 0

    @property
    def rate(self) -> float:
        """About how many jobs a second the workers can get through."""
        return self._settings.in_memory_workers / self._duration

    def holds(self, job_id: str) -> bool:
        return job_id in self._held

    def hold(self, captures: Sequence[Capture], asked_at: float) -> list[Run]:
        """Take charge of captures that were asked for at the monotonic time `asked_at`."""
        runs = [Run(capture, asked_at) for capture in captures]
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
            return [run for run in self._held.values() if not run.lost]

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
            if len(self._unfinished) > self._settings.in_memory_workers:
                self._give_back_queue()

    def _give_back_queue(self) -> None:
        while run := self.workers.take():
            self._finish(run, self._clock.monotonic())

    # Running them.

    def _work(self, run: Run) -> None:
        capture, clock = run.capture, self._clock
        while (early := capture.run_at - self._store_clock.earliest()) > 0 and early < _MAX_QUEUED:
            clock.sleep(early)
        started_at = clock.monotonic()
        # After a freeze, another engine may have the job by now.
        stale = started_at - run.confirmed_at > self._start_within
        if early > 0 or stale or run.should_stop or self._closed:
            self._finish(run, started_at)
            return

        run.outcome = self._attempt(run)
        finished_at = clock.monotonic()
        self._duration += (finished_at - started_at + 1e-6 - self._duration) / 8
        self._finish(run, finished_at)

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
            token = active_run.set((run, self._host))
            failure = self._invoker.invoke(capture.call)
            active_run.reset(token)
        if run.told_to_stop:  # if it has committed a complete(), the release will find nothing
            return Outcome.INTERRUPTED
        if failure is None:
            return Outcome.DONE
        LOG.error("Job %s (%r) failed: %s", capture.id, capture.call.func_name, failure.error)
        return failure

    def _finish(self, run: Run, now: float) -> None:
        run.finished_at = now
        self._unfinished.discard(run)
        self.recorder.add(run)
        self._offer_room()

    def _recorded(self, runs: Sequence[Run]) -> None:
        self.forget(runs)
        self.on_recorded(runs)
        self._offer_room()

    def _offer_room(self) -> None:
        if self._room_wanted and self._room():
            self._room_wanted = False
            self.on_room()

    def cancel(self, runs: Sequence[Run]) -> None:
        """Drop runs that were never submitted."""
        self._unfinished.difference_update(runs)
        self.forget(runs)
        self._offer_room()

    # Stopping.

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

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
        for loop in (self.recorder, self.renewer):  # renewal stops last
            loop.stop()
            loop.join()
