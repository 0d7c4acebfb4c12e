"""A process that runs the jobs that engines send. It has no timers, and polls for nothing."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from mistral_sched.attempts.run import Run
from mistral_sched.attempts.runtime import Runtime
from mistral_sched.engine.base import announce_unowned
from mistral_sched.engine.registered import RegisteredEngine
from mistral_sched.executors.base import Driver
from mistral_sched.executors.intake import Intake
from mistral_sched.executors.runner import Runner
from mistral_sched.loop import Loop


class Worker(RegisteredEngine):
    """Without a `driver`, whoever receives the messages passes them to the `intakes`."""

    def __init__(self, runtime: Runtime, driver: Driver | None, *, listen: bool = True) -> None:
        super().__init__(runtime, "worker", listen=listen)
        self.intakes: dict[str, Intake] = {}
        self._consumers: dict[str, Loop] = {}
        for queue, size in runtime.settings.workers_by_queue.items():
            runner = Runner(queue, self.attempts, size, functools.partial(self._on_room, queue))
            intake = Intake(self._store, runner, lambda: self.membership.node_id, runtime.settings)
            self.runners.append(runner)
            self.intakes[queue] = intake
            if driver:
                self._consumers[queue] = driver.consumer(queue, intake)
        self.lasting_loops += self.intakes.values()
        self.feeding_loops = list(self._consumers.values())
        self.membership.join_cluster()

    def left_unowned(self, queues: Collection[str]) -> None:
        announce_unowned(self._store, queues)

    def _on_room(self, queue: str) -> None:
        if consumer := self._consumers.get(queue):
            consumer.wake()

    def _on_recorded(self, runs: Sequence[Run]) -> None:
        super()._on_recorded(runs)
        for intake in self.intakes.values():
            intake.note_recorded(runs)
