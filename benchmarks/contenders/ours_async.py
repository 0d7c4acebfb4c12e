"""mistral_sched through its async interface, on uvloop and asyncpg as pgqueuer is."""

from __future__ import annotations

from collections.abc import Sequence

from benchmarks.contenders.base import Arguments, Asynchronous, Load
from benchmarks.contenders.ours import Ours
from mistral_sched import SchedulerJob
from mistral_sched.aio import create_async_scheduler

_WORK = "benchmarks.job.work_async"


class OursAsync(Asynchronous):
    install = Ours.install

    def start(self) -> None:
        self.scheduler = create_async_scheduler(self.url, **self.options)
        self.run(self.scheduler.start())

    async def schedule(self, producer: int, jobs: Sequence[Arguments], delay: float) -> None:
        await self.scheduler.schedule_many([SchedulerJob(delay, None, _WORK, job) for job in jobs])

    async def schedule_async_session(
        self, producer: int, jobs: Sequence[Arguments], delay: float, load: Load
    ) -> None:
        (job,) = jobs
        async with self.sessions() as session, session.begin():
            await self.scheduler.schedule(SchedulerJob(delay, None, _WORK, job), session=session)
