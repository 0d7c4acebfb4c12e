"""The default scheduler: timers in memory, with the store as the safety net."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from mistral_sched.config.settings import Settings
from mistral_sched.engine.base import announce_unowned
from mistral_sched.engine.queues import ServedQueue
from mistral_sched.engine.work_stealing import WorkStealingEngine
from mistral_sched.engine.worker import Worker
from mistral_sched.executors import Drivers
from mistral_sched.job import DEFAULT_QUEUE, JobContext
from mistral_sched.listeners import Listener
from mistral_sched.records import NewJob
from mistral_sched.schedulers.base import BaseScheduler
from mistral_sched.stores.base import Session, Store
from mistral_sched.stores.lines import NEW_FOR, Hint


class WorkStealingScheduler(BaseScheduler):
    _engine: WorkStealingEngine | Worker | None

    def __init__(
        self,
        store: Store,
        settings: Settings,
        session_provider: Callable[[], Session | None] | None = None,
        context: JobContext | None = None,
        listeners: Sequence[Listener] = (),
    ) -> None:
        self._drivers = Drivers(store, settings)
        super().__init__(store, settings, session_provider, context, listeners)

    def _new_engine(self) -> WorkStealingEngine | Worker:
        if self._settings.role == "worker":
            return Worker(self._runtime, self._drivers)
        return WorkStealingEngine(self._runtime, self._drivers)

    def stop(self, graceful: bool = False, timeout: float | None = None) -> None:
        super().stop(graceful, timeout)
        self._drivers.close()

    def _insert(self, jobs: Sequence[NewJob]) -> dict[str, str]:
        me, ours, others = self._assign(jobs, keyed_too=True)
        reserved = [(queue, own, queue.reserve(me, own)) for queue, own in ours.items()]
        let_through, skipped = set[str](), dict[str, str]()
        try:
            if any(job.controls and job.keyed for job in jobs):
                let_through, skipped = self._store.keys.insert(jobs)
            else:
                self._store.insert(jobs)
        except BaseException:
            for queue, own, reservation in reserved:
                reservation.cancel()
                queue.arm(me, own)  # they may have been stored all the same
            raise
        for queue, own, reservation in reserved:
            queue.take_stored(me, own, reservation)
        self._announce([job for job in others if not job.keyed])
        self._left_unowned(let_through)
        return skipped

    def _insert_in(self, session: Session, jobs: Sequence[NewJob]) -> None:
        me, ours, others = self._assign(jobs, keyed_too=False)

        def committed() -> None:
            for queue, own in ours.items():
                queue.arm(me, own)
            self._announce([job for job in others if not job.keyed])
            self._changes.settle({job.key for job in others if job.keyed})

        self._store.insert_in(session, jobs, committed)

    def _assign(
        self, jobs: Sequence[NewJob], *, keyed_too: bool
    ) -> tuple[str, dict[ServedQueue, list[NewJob]], list[NewJob]]:
        """Make our engine the owner of what it can run. Return its id, those jobs, and the rest."""
        engine = self._engine
        me, queues = "", {}
        if isinstance(engine, WorkStealingEngine):
            me, queues = engine.membership.node_id, engine.queues
        ours: dict[ServedQueue, list[NewJob]] = defaultdict(list)
        others: list[NewJob] = []
        usual = queues.get(DEFAULT_QUEUE)
        for job in jobs:
            queue = usual
            if job.controls is not None:
                queue = None if job.keyed and not keyed_too else queues.get(job.line)
            job.owner, job.captured_at = me if queue else None, None
            (ours[queue] if queue else others).append(job)
        return me, ours, others

    def _announce(self, jobs: Sequence[NewJob]) -> None:
        """Heartbeats find the jobs that are due later in good time, unless they have a limit."""
        if not jobs:
            return
        now = self._store.clock.latest()
        soon = now + 2 * self._settings.heartbeat_interval
        lines = {job.line for job in jobs if job.run_at <= soon or job.line != job.queue}
        if self._engine is None and all(job.run_at >= now - NEW_FOR for job in jobs):
            announce_unowned(self._store, lines, Hint.NEW_JOBS)
        else:
            self._left_unowned(lines)
