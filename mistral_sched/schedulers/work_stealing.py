"""The default scheduler: timers in memory, with the store as the safety net."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from mistral_sched.executors import open_driver
from mistral_sched.executors.base import Driver
from mistral_sched.executors.runner import Runner
from mistral_sched.job import DEFAULT_QUEUE, JobContext
from mistral_sched.listeners import Listener
from mistral_sched.records import NewJob, Roster
from mistral_sched.schedulers.base import Scheduler
from mistral_sched.schedulers.chores import Chores
from mistral_sched.schedulers.lane import Lane
from mistral_sched.schedulers.member import Member
from mistral_sched.schedulers.worker import Worker
from mistral_sched.settings import Settings
from mistral_sched.stores.base import Session, Store
from mistral_sched.stores.lines import Hint


class WorkStealingEngine(Member):
    def __init__(self, driver: Driver, runners: Mapping[str, Runner]) -> None:
        super().__init__(driver.store, list(runners.values()), driver.settings, "engine")
        self.lanes = {q: Lane(q, driver, runner, self.membership) for q, runner in runners.items()}
        feeding = [loop for lane in self.lanes.values() for loop in lane.loops]
        self.loops = (*feeding, Chores(driver.store, driver.settings))
        self._handlers[Hint.JOBS] = self._want_adoption
        self.membership.on_roster = self._on_roster
        self.membership.join_cluster()

    def left_unowned(self, queues: Collection[str]) -> None:
        """Peers are told only of the jobs that this engine cannot start."""
        lanes = [self.lanes.get(queue) for queue in queues]
        if not all([lane and lane.adopt_soon() for lane in lanes]):  # noqa: C419 - ask each
            self._store.announce(Hint.JOBS)

    def _want_adoption(self) -> None:
        for lane in self.lanes.values():
            lane.poller.want_adoption()

    def _on_roster(self, roster: Roster) -> None:
        self.settler.see(roster)
        for lane in self.lanes.values():
            lane.see(roster)


class WorkStealingScheduler(Scheduler):
    _engine: WorkStealingEngine | Worker | None

    def __init__(
        self,
        store: Store,
        settings: Settings,
        session_provider: Callable[[], Session | None] | None = None,
        context: JobContext | None = None,
        listeners: Sequence[Listener] = (),
    ) -> None:
        self._driver = open_driver(store, settings)
        super().__init__(store, settings, session_provider, context, listeners)

    def _new_engine(self) -> WorkStealingEngine | Worker:
        workers = self._settings.workers_by_queue
        runners = {queue: self._new_runner(self._store, size) for queue, size in workers.items()}
        if self._settings.role == "worker":
            return Worker(self._store, runners, self._settings, self._driver.consumer)
        return WorkStealingEngine(self._driver, runners)

    def stop(self, graceful: bool = False, timeout: float | None = None) -> None:
        super().stop(graceful, timeout)
        self._driver.close()

    def _insert(self, jobs: Sequence[NewJob]) -> None:
        me, ours, others = self._claim(jobs)
        reserved = [(lane, own, lane.reserve(me, own)) for lane, own in ours.items()]
        try:
            self._store.insert(jobs)
        except BaseException:
            for lane, own, reservation in reserved:
                reservation.cancel()
                lane.arm(me, own)  # they may have been stored all the same
            raise
        for lane, own, reservation in reserved:
            reservation.start()
            if reservation.size < len(own):
                lane.arm(me, [job for job in own if job.captured_at is None])
        self._announce(others)

    def _insert_in(self, session: Session, jobs: Sequence[NewJob]) -> None:
        me, ours, others = self._claim(jobs)

        def committed() -> None:
            for lane, own in ours.items():
                lane.arm(me, own)
            self._announce([job for job in others if not job.keyed])
            self._settle({job.key for job in others if job.keyed})

        self._store.insert_in(session, jobs, committed)

    def _claim(self, jobs: Sequence[NewJob]) -> tuple[str, dict[Lane, list[NewJob]], list[NewJob]]:
        """Make our engine the owner of what it can run. Return its id, those jobs, and the rest."""
        engine = self._engine
        me, lanes = "", {}
        if isinstance(engine, WorkStealingEngine):
            me, lanes = engine.membership.node_id, engine.lanes
        ours: dict[Lane, list[NewJob]] = defaultdict(list)
        others: list[NewJob] = []
        usual = lanes.get(DEFAULT_QUEUE)
        for job in jobs:
            lane = usual if job.controls is None else None if job.keyed else lanes.get(job.queue)
            job.owner, job.captured_at = me if lane else None, None
            (ours[lane] if lane else others).append(job)
        return me, ours, others

    def _announce(self, jobs: Sequence[NewJob]) -> None:
        """Heartbeats find the jobs that are due later, in good time."""
        if jobs:
            soon = self._store.clock.latest() + 2 * self._settings.heartbeat_interval
            self._left_unowned({job.queue for job in jobs if job.run_at <= soon})
