"""A process that runs the jobs that engines send. It has no timers, and polls for nothing."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from mistral_sched.executors.intake import Intake
from mistral_sched.executors.runner import Runner
from mistral_sched.loop import Loop
from mistral_sched.schedulers.member import Member
from mistral_sched.settings import Settings
from mistral_sched.stores.base import Store
from mistral_sched.stores.lines import Hint


class Worker(Member):
    """Without `consumer`, whoever receives the messages passes them to the `intakes`."""

    def __init__(
        self,
        store: Store,
        runners: Mapping[str, Runner],
        settings: Settings,
        consumer: Callable[[str, Intake], Loop] | None = None,
        *,
        listen: bool = True,
    ) -> None:
        super().__init__(store, list(runners.values()), settings, "worker", listen=listen)
        self.intakes = {
            queue: Intake(store, runner, lambda: self.membership.node_id, settings)
            for queue, runner in runners.items()
        }
        self.presence += self.intakes.values()
        self.loops = [consumer(*pair) for pair in self.intakes.items()] if consumer else []
        self.membership.join_cluster()

    def left_unowned(self, queues: Collection[str]) -> None:
        if queues:
            self._store.announce(Hint.JOBS)
