"""The default scheduler: timers in memory, with the store as the safety net."""

from __future__ import annotations

from collections.abc import Sequence

from mistral_sched.coordination import open_coordinator
from mistral_sched.executors.local import LocalExecutor
from mistral_sched.executors.run import Outcome, Run
from mistral_sched.executors.runner import Runner
from mistral_sched.loop import Loop
from mistral_sched.records import Capture, Failure, NewJob, Roster, Timer
from mistral_sched.schedulers.balancer import Balancer
from mistral_sched.schedulers.base import Scheduler
from mistral_sched.schedulers.chores import Chores
from mistral_sched.schedulers.dispatcher import Dispatcher
from mistral_sched.schedulers.engine import Engine
from mistral_sched.schedulers.listener import Listener
from mistral_sched.schedulers.membership import Membership
from mistral_sched.schedulers.poller import Poller
from mistral_sched.schedulers.timers import TimerQueue
from mistral_sched.settings import Settings
from mistral_sched.stores.base import Session, Store
from mistral_sched.stores.lines import Hint


class WorkStealingEngine(Engine):
    def __init__(self, store: Store, runner: Runner, settings: Settings) -> None:
        super().__init__(store, runner, settings.store_timeout)
        self._executor = LocalExecutor(store, runner)
        self.timers = timers = TimerQueue(settings.max_in_memory_jobs)
        self.membership = member = Membership(store, open_coordinator(store, settings), settings)
        self.dispatcher = Dispatcher(store, self._executor, timers, member, settings)
        self.poller = Poller(store, timers, self.dispatcher, member, settings)
        self.balancer = Balancer(store, timers, self.dispatcher, member, settings)
        self.loops = (self.balancer, self.dispatcher, self.poller, Chores(store, settings))
        self._presence: list[Loop] = [member]
        """The loops that go on until the last job is recorded."""
        if store.hint_line:
            handlers = {Hint.JOBS: self.poller.want_adoption, Hint.NODES: member.wake}
            self._presence.append(Listener(store.hint_line, handlers))

        runner.on_room = self.dispatcher.wake
        runner.on_recorded = self._on_recorded
        self.dispatcher.on_progress = self.poller.top_up
        self.balancer.on_given_up = self.poller.note_backlog
        member.on_roster = self._on_roster
        member.on_evicted = lambda: runner.lose(runner.held())
        member.join_cluster()

    def start(self) -> None:
        super().start()
        for loop in self._presence:
            loop.start()

    def _on_roster(self, roster: Roster) -> None:
        self.poller.see(roster)
        self.balancer.see(roster)

    def insert(self, jobs: Sequence[NewJob]) -> None:
        """A job that is due, with a worker to spare, is inserted captured: one write, not two."""
        me, now = self.membership.node_id, self._store.clock.earliest()
        # Not ahead of older jobs, though.
        behind = self.poller.backlog or self.timers.next_at <= now
        due = [] if behind else [job for job in jobs if job.run_at <= now]
        reservation = self._executor.reserve(
            [Capture(job.id, me, 1, job.run_at, 0, job.call) for job in due]
        )
        for job in jobs:
            job.owner, job.captured_at = me, None
        for job in due[: reservation.size]:
            job.captured_at = now
        try:
            self._store.insert(jobs)
        except BaseException:
            reservation.cancel()
            self._arm(me, jobs)  # they may have been stored all the same
            raise
        reservation.start()
        if reservation.size < len(jobs):
            self._arm(me, [job for job in jobs if job.captured_at is None])

    def insert_in(self, session: Session, jobs: Sequence[NewJob]) -> None:
        me = self.membership.node_id
        for job in jobs:
            job.owner = me
        self._store.insert_in(session, jobs, lambda: self._arm(me, jobs))

    def _arm(self, owner: str, jobs: Sequence[NewJob]) -> None:
        if owner == self.membership.node_id and not self.dispatcher.stopping:
            self.dispatcher.arm([Timer(job.run_at, job.id) for job in jobs])
        else:  # the engine stopped, or was evicted, while the jobs were being written
            self._store.announce(Hint.JOBS)
            self.poller.want_adoption()

    def _on_recorded(self, runs: Sequence[Run]) -> None:
        waiting = []
        for run in runs:
            capture, outcome = run.capture, run.outcome
            if outcome is Outcome.DONE:
                continue
            if not isinstance(outcome, Failure):
                waiting.append(Timer(capture.run_at, capture.id, capture.crashes))
            elif outcome.unloadable:
                self.poller.note_unloadable(capture.call.func_name)
        if waiting and self.dispatcher.stopping:
            self._store.announce(Hint.JOBS)
        self.dispatcher.arm(waiting)
        self.dispatcher.recheck()

    def _release_waiting_jobs(self) -> None:
        self.membership.give_up_waiting_jobs()

    def _leave(self) -> None:
        for loop in self._presence:
            loop.stop()
            loop.join()
        self.membership.leave()


class WorkStealingScheduler(Scheduler):
    _engine: WorkStealingEngine | None

    def _new_engine(self) -> WorkStealingEngine:
        return WorkStealingEngine(self._store, self._new_runner(self._store), self._settings)

    def _insert(self, jobs: Sequence[NewJob]) -> None:
        if engine := self._engine:
            engine.insert(jobs)
        else:
            self._store.insert(jobs)
            self._announce(jobs)

    def _insert_in(self, session: Session, jobs: Sequence[NewJob]) -> None:
        if engine := self._engine:
            engine.insert_in(session, jobs)
        else:
            self._store.insert_in(session, jobs, lambda: self._announce(jobs))

    def _announce(self, jobs: Sequence[NewJob]) -> None:
        """Heartbeats find the jobs that are due later, in good time."""
        soon = self._store.clock.latest() + 2 * self._settings.heartbeat_interval
        if any(job.run_at <= soon for job in jobs):
            self._left_unowned()

    def _left_unowned(self) -> None:
        if engine := self._engine:
            engine.poller.want_adoption()
        super()._left_unowned()
