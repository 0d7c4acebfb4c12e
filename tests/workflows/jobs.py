"""Workflows for engine processes. They report to a journal."""

from mistral_sched import SchedulerJob, current_job
from tests.support import jobs
from tests.support.journal import Journal
from tests.support.waiting import wait_until


def three_steps(directory, name):
    """The second waits at the gate of its name."""
    job = current_job()
    for step in "abc":
        job.step(step, jobs.work, directory=directory, name=step, gate=step == "b" and step)


def fan_in(directory, name, width):
    results = current_job().gather("all", [SchedulerJob.call(double, n) for n in range(width)])
    Journal(directory).record("gathered", name, results=results)


def double(number: int) -> int:
    return 2 * number


def with_each_wait() -> list[int]:
    job = current_job()
    first = job.step("first", lambda: job.attempt)
    job.sleep("pause", 0.01)
    return job.gather("all", [SchedulerJob.call(double, n) for n in (first, job.receive("x", int))])


def see_through_each_wait(scheduler, client, patience):
    """For the tests of an executor."""
    job = scheduler.schedule(SchedulerJob.call(with_each_wait).options(keep=3600))
    wait_until(lambda: client.get(job.id).waits_for == "signal", patience)
    assert client.signal("x", 5, id=job.id) == 1
    assert client.result(job.id, patience) == [2, 10]
