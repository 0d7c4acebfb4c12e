"""mistral_sched through its async interface, on uvloop and asyncpg as pgqueuer is."""

from __future__ import annotations

from collections.abc import Sequence

from benchmarks.contenders import our_workflows
from benchmarks.contenders.base import Arguments, Asynchronous, Load
from benchmarks.contenders.our_jobs import MAKERS
from benchmarks.contenders.ours import Ours
from mistral_sched import SchedulerJob
from mistral_sched.aio import create_async_scheduler


class OursAsync(Asynchronous):
    install = Ours.install
    made = Ours.made
    _make = staticmethod(MAKERS["async def"])

    def start(self) -> None:
        client = self.options.pop("client", False)
        self.scheduler = create_async_scheduler(self.url, **self.options)
        if not client:
            self.run(self.scheduler.start())

    def begin(self, workflow: str, *args: float) -> str:
        job = SchedulerJob.call(getattr(our_workflows, f"{workflow}_async"), *args)
        return self.run(self.scheduler.schedule(job)).id

    async def schedule(self, producer: int, jobs: Sequence[Arguments], delay: float) -> None:
        await self.scheduler.schedule_many(self.made(jobs, delay))

    async def schedule_async_session(
        self, producer: int, jobs: Sequence[Arguments], delay: float, load: Load
    ) -> None:
        (job,) = self.made(jobs, delay)
        async with self.sessions() as session, session.begin():
            await self.scheduler.schedule(job, session=session)
