"""Each workflow that ours is timed with."""

from __future__ import annotations

from benchmarks.job import work
from benchmarks.workflow_job import double, double_async, end, take_steps, take_steps_async
from mistral_sched import SchedulerJob, current_job


def steps(first: int, since: float, until: float) -> None:
    job = current_job()
    take_steps(first, since, until, lambda n: job.step(f"s{n}", double, n))


async def steps_async(first: int, since: float, until: float) -> None:
    job = current_job()
    await take_steps_async(first, since, until, lambda n: job.astep(f"s{n}", double_async, n))


def sleep(number: int, seconds: float) -> None:
    work(number, 0)
    current_job().sleep("sleep", seconds)
    end(number)


def long_sleep(seconds: float) -> None:
    """It notes nothing, since the notes would count as the engine's memory."""
    current_job().sleep("sleep", seconds)


def receive(number: int) -> None:
    work(number, 0)
    end(number, current_job().receive("signal", float))


def fan_in(count: int) -> None:
    job = current_job()
    # A list, as most users will write it, although the parent then builds it again to go on.
    end(0, job.gather("children", doubles(count)))


def doubles(count: int) -> list[SchedulerJob]:
    return [SchedulerJob.call(double, number) for number in range(count)]
