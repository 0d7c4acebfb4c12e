"""A process that runs the jobs that engines send. It has no timers, and polls for nothing."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from mistral_sched.attempts.run import Run
from mistral_sched.attempts.runtime import Runtime
from mistral_sched.engine.base import announce_unowned
from mistral_sched.engine.registered import RegisteredEngine
from mistral_sched.executors import Drivers
from mistral_sched.executors.intake import Intake
from mistral_sched.executors.runner import Runner
from mistral_sched.executors.threads import threads_for
from mistral_sched.loop import Loop


class Worker(RegisteredEngine):
    """Without `drivers`, whoever receives the messages passes them to the `intakes`."""

    def __init__(
        self,
        runtime: Runtime,
        drivers: Drivers | None,
        *,
        listen: bool = True,
        node_id: str | None = None,
    ) -> None:
        super().__init__(runtime, "worker", listen=listen, node_id=node_id)
        self.intakes: dict[str, Intake] = {}
        self._consumers: dict[str, Loop] = {}
        with self._joining():
            for queue, size in runtime.settings.workers_by_queue.items():
                pool = (drivers.of(queue)._pool if drivers else threads_for)(size, self.attempts)
                runner = Runner(queue, self.attempts, pool, functools.partial(self._on_room, queue))
                self.runners.append(runner)
                self.intakes[queue] = intake = Intake(
                    self._store, runner, lambda: self.membership.node_id, runtime.settings
                )
                if drivers:
                    self._consumers[queue] = drivers.sender_of(queue).consumer(queue, intake)
            self.lasting_loops += self.intakes.values()
            self.feeding_loops = list(self._consumers.values())

    def left_unowned(self, queues: Collection[str]) -> None:
        announce_unowned(self._store, queues)

    def _on_room(self, queue: str) -> None:
        if consumer := self._consumers.get(queue):
            consumer.wake()

    def _on_recorded(self, runs: Sequence[Run]) -> None:
        super()._on_recorded(runs)
        for intake in self.intakes.values():
            intake.note_recorded(runs)
