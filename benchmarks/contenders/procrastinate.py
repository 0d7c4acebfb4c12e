"""procrastinate on psycopg 3 and uvloop, with ten workers, deleting finished jobs."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

import procrastinate

from benchmarks.contenders.base import MAX_PRODUCERS, Arguments, Asynchronous
from benchmarks.job import work_async


class Procrastinate(Asynchronous):
    def __init__(self, url: str, **options: Any) -> None:
        super().__init__(url, **options)
        connector = procrastinate.PsycopgConnector(conninfo=url, max_size=MAX_PRODUCERS + 10)
        self._app = procrastinate.App(connector=connector)
        self._task = self._app.task(name="work")(work_async)
        self.run(self._open())

    async def _open(self) -> None:
        await self._app.open_async()

    def install(self) -> None:
        self.run(self._app.schema_manager.apply_schema_async())

    def start(self) -> None:
        self.run(self._start())

    async def _start(self) -> None:
        self._worker = asyncio.create_task(
            self._app.run_worker_async(
                concurrency=10, delete_jobs="always", install_signal_handlers=False
            )
        )

    async def schedule(self, producer: int, jobs: Sequence[Arguments], delay: float) -> None:
        task = self._task.configure(schedule_in={"seconds": delay}) if delay else self._task
        await task.batch_defer_async(*jobs)
