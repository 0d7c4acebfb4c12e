"""pgqueuer on asyncpg and uvloop, with a connection for each producer."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence
from datetime import timedelta

import asyncpg
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

from benchmarks.contenders.base import MAX_PRODUCERS, Arguments, Asynchronous
from benchmarks.job import work_async


class PgQueuer(Asynchronous):
    def install(self) -> None:
        self.run(self.run(self._connect()).install())

    def start(self) -> None:
        self.run(self._start())

    async def _start(self) -> None:
        self._producers = [await self._connect() for _ in range(MAX_PRODUCERS)]
        manager = QueueManager(await self._connect())

        @manager.entrypoint("work")
        async def work(job: Job) -> None:
            await work_async(**json.loads(job.payload))

        self._worker = asyncio.create_task(manager.run(**self.options))

    async def schedule(self, producer: int, jobs: Sequence[Arguments], delay: float) -> None:
        count = len(jobs)
        await self._producers[producer].enqueue(
            ["work"] * count,
            [json.dumps(job).encode() for job in jobs],
            [0] * count,
            [timedelta(seconds=delay)] * count,
        )

    async def _connect(self) -> Queries:
        return Queries(AsyncpgDriver(await asyncpg.connect(self.url)))
