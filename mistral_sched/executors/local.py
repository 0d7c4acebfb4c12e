"""Runs jobs on the engine's own threads."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from mistral_sched.attempts.run import Run
from mistral_sched.executors.base import Driver, Executor, Reservation
from mistral_sched.executors.runner import Runner
from mistral_sched.records import Capture, Timer
from mistral_sched.stores.base import Store


class LocalDriver(Driver):
    def executor(self, queue: str, runner: Runner) -> Executor:
        return LocalExecutor(self.store, runner)


class LocalExecutor(Executor):
    def __init__(self, store: Store, runner: Runner) -> None:
        super().__init__()
        self._store = store
        self._runner = runner
        self._contains_crashes = runner.pool.kills
        self._reserving = threading.Lock()

    def room(self) -> int:
        return self._runner.room()

    def holds(self, job_id: str) -> bool:
        return self._runner.holds(job_id)

    def dispatch(self, owner: str, timers: Sequence[Timer], ahead: float) -> list[Timer]:
        runner = self._runner
        # The store would hand over a job that we hold a second time.
        ids = runner.not_held({timer.id: None for timer in timers})  # each once, in order
        asked_at = self._store.clock.local.monotonic()
        taken = {c.id: c for c in self._store.prefetch(owner, ids, ahead)} if ids else {}
        runner.submit(runner.hold([taken[i] for i in ids if i in taken], asked_at))
        return [timer for timer in timers if timer.id not in taken]

    def reserve(self, captures: Sequence[Capture]) -> Reservation:
        with self._reserving:
            now = self._store.clock.local.monotonic()
            runs = self._runner.hold(captures[: self.room()], now, stored=False)
            return _Reserved(self._runner, runs)


class _Reserved(Reservation):
    def __init__(self, runner: Runner, runs: list[Run]) -> None:
        self._runner = runner
        self._runs = runs
        self.size = len(runs)

    def start(self) -> None:
        for run in self._runs:
            run.stored = True
        self._runner.submit(self._runs)

    def cancel(self) -> None:
        self._runner.drop(self._runs)
