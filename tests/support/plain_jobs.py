"""Job functions that only succeed or fail."""

from mistral_sched import SchedulerJob


def job(run_after=0, **options):
    return SchedulerJob(run_after, func_name=succeed, **options)


def succeed(**arguments):
    pass


def fail(message="It broke"):
    raise ValueError(message)
