"""pgqueuer on asyncpg and uvloop, with a connection for each producer."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import asyncpg
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

from benchmarks.contenders.base import MAX_PRODUCERS, Arguments, Asynchronous, Load
from benchmarks.job import work_async


class PgQueuer(Asynchronous):
    def install(self) -> None:
        self.run(self.run(self._connect()).install())

    def start(self) -> None:
        self.run(self._start())

    async def _start(self) -> None:
        self._connections = [await asyncpg.connect(self.url) for _ in range(MAX_PRODUCERS)]
        self._producers = [Queries(AsyncpgDriver(each)) for each in self._connections]
        if self.options.get("client"):
            return
        manager = QueueManager(await self._connect())

        @manager.entrypoint("work")
        async def work(job: Job) -> None:
            await work_async(**json.loads(job.payload))

        self._worker = asyncio.create_task(manager.run(**self.options))

    async def schedule(
        self, producer: int, jobs: Sequence[Arguments], delay: float, **options: Any
    ) -> None:
        count = len(jobs)
        await self._producers[producer].enqueue(
            ["work"] * count,
            [json.dumps(job).encode() for job in jobs],
            [0] * count,
            [timedelta(seconds=delay)] * count,
            **options,
        )

    async def schedule_session(
        self, producer: int, jobs: Sequence[Arguments], delay: float, load: Load
    ) -> None:
        async with self._connections[producer].transaction():
            await self.schedule(producer, jobs, delay)

    async def schedule_async_session(
        self, producer: int, jobs: Sequence[Arguments], delay: float, load: Load
    ) -> None:
        (job,) = jobs
        async with self.sessions() as session, session.begin():
            connection = await (await session.connection()).get_raw_connection()
            raw = connection.driver_connection
            if "queries" not in connection.info:
                connection.info["queries"] = Queries(AsyncpgDriver(raw))
            # SQLAlchemy would begin only at a statement of its own, which pgqueuer is spared.
            async with raw.transaction():
                await connection.info["queries"].enqueue("work", json.dumps(job).encode())

    async def schedule_skip(
        self, producer: int, jobs: Sequence[Arguments], delay: float, load: Load
    ) -> None:
        keys = [load.key(job["number"]) for job in jobs]
        await self.schedule(producer, jobs, delay, dedupe_key=keys, on_conflict="skip")

    async def _connect(self) -> Queries:
        return Queries(AsyncpgDriver(await asyncpg.connect(self.url)))
