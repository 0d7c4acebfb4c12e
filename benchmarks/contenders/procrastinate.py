"""procrastinate on psycopg 3 and uvloop, with ten workers, deleting finished jobs."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

import procrastinate
import psycopg

from benchmarks.contenders.base import MAX_PRODUCERS, Arguments, Asynchronous, Load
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
        self._caller = await psycopg.AsyncConnection.connect(self.url)
        self._worker = asyncio.create_task(
            self._app.run_worker_async(
                concurrency=10, delete_jobs="always", install_signal_handlers=False
            )
        )

    async def schedule(
        self, producer: int, jobs: Sequence[Arguments], delay: float, **options: Any
    ) -> None:
        if delay:
            options["schedule_in"] = {"seconds": delay}
        await self._task.configure(**options).batch_defer_async(*jobs)

    async def schedule_session(
        self, producer: int, jobs: Sequence[Arguments], delay: float, load: Load
    ) -> None:
        async with self._caller.transaction():
            await self.schedule(producer, jobs, delay, connection=self._caller)

    async def schedule_skip(
        self, producer: int, jobs: Sequence[Arguments], delay: float, load: Load
    ) -> None:
        (job,) = jobs  # one duplicate would fail a whole batch
        await self.schedule(producer, jobs, delay, queueing_lock=load.key(job["number"]))

    async def schedule_serial(
        self, producer: int, jobs: Sequence[Arguments], delay: float, load: Load
    ) -> None:
        (job,) = jobs
        await self.schedule(producer, jobs, delay, lock=load.key(job["number"]))
