"""All that an engine has for one queue: timers, workers, and the loops that feed them."""

from __future__ import annotations

from collections.abc import Sequence

from mistral_sched.executors.base import Driver, Reservation
from mistral_sched.executors.run import Outcome, Run
from mistral_sched.executors.runner import Runner
from mistral_sched.records import Capture, NewJob, Roster, Timer
from mistral_sched.schedulers.balancer import Balancer
from mistral_sched.schedulers.dispatcher import Dispatcher
from mistral_sched.schedulers.membership import Membership
from mistral_sched.schedulers.poller import Poller
from mistral_sched.schedulers.timers import TimerQueue
from mistral_sched.stores.lines import Hint


class Lane:
    def __init__(self, queue: str, driver: Driver, runner: Runner, member: Membership) -> None:
        store, settings = driver.store, driver.settings
        self.runner = runner
        self._store = store
        self._member = member
        self._executor = driver.executor(queue, runner)
        self.timers = timers = TimerQueue(settings.max_in_memory_jobs)
        self.dispatcher = Dispatcher(store, self._executor, timers, member, settings)
        self.poller = Poller(store, timers, self.dispatcher, member, settings, queue)
        self.balancer = Balancer(store, timers, self.dispatcher, member, settings, queue)
        self.loops = (*self._executor.loops, self.balancer, self.dispatcher, self.poller)

        runner.on_room = self._executor.on_room = self.dispatcher.wake
        runner.on_recorded.append(self._on_recorded)
        runner.recorder.before_unloadable = self.poller.note_unloadable
        self.dispatcher.on_progress = self.poller.top_up
        self.poller.on_count = runner.audience.count
        self.balancer.on_given_up = self._on_given_up

    def see(self, roster: Roster) -> None:
        self._executor.see(roster)
        self.poller.see(roster)
        self.balancer.wake()

    def adopt_soon(self) -> bool:
        """Look for jobs with no owner. Return whether there is room for one."""
        self.poller.want_adoption()
        return not self.poller.backlog.waits and self._executor.room() > 0

    def reserve(self, owner: str, jobs: Sequence[NewJob]) -> Reservation:
        """Mark as captured the plain jobs that are due and have a worker: one write, not two."""
        now = self._store.clock.earliest()
        behind = self.poller.backlog.waits or self.timers.next_at <= now  # older jobs go first
        plain = not behind and not any(job.controls for job in jobs)
        due = [job for job in jobs if job.run_at <= now] if plain else []
        reservation = self._executor.reserve(
            [Capture(job.id, owner, 1, job.run_at, 0, job.call) for job in due]
        )
        for job in due[: reservation.size]:
            job.captured_at = now
        return reservation

    def arm(self, owner: str, jobs: Sequence[NewJob]) -> None:
        if owner == self._member.node_id and not self.dispatcher.stopping:
            self.dispatcher.arm(
                [Timer(j.run_at, j.id, 0, j.controls.priority if j.controls else 0) for j in jobs]
            )
        else:  # the engine stopped, or was evicted, while the jobs were being written
            self._store.announce(Hint.JOBS)
            self.poller.want_adoption()

    def _on_given_up(self, count: int) -> None:
        self.poller.note_backlog()
        self.runner.audience.count("given_up", count)

    def _on_recorded(self, runs: Sequence[Run]) -> None:
        waiting = []
        for run in [run for run in runs if run.outcome is not Outcome.DONE]:
            capture = run.capture
            if (run_at := run.due_again_at) is not None:
                waiting.append(Timer(run_at, capture.id, capture.crashes, run.controls.priority))
        if waiting and self.dispatcher.stopping:
            self._store.announce(Hint.JOBS)
        self.dispatcher.arm(waiting)
        self.dispatcher.recheck()
