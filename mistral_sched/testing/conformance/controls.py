"""Fixtures and shorthands for the job controls, which only the default scheduler has."""

from dataclasses import replace
from datetime import datetime, timezone

import pytest

from mistral_sched import current_job
from mistral_sched.records import Edit
from mistral_sched.testing import ManualScheduler

from . import jobs
from .harness import call

START = datetime(2100, 1, 1, tzinfo=timezone.utc)

default_only = pytest.mark.parametrize("scheduler_type", ["default"])


@pytest.fixture
def manual(url, journal):
    """A scheduler on the store under test, whose clock moves only when told."""
    with ManualScheduler(url, now=START) as scheduler:
        yield scheduler


def controlled(function, *, after=0, key="k", **controls):
    return replace(call(function, after=after, key=key), **controls)


def noting(value, **options):
    return controlled(jobs.note, func_args={"value": value}, **options)


def pass_time(manual, seconds):
    """Return how many jobs then ran."""
    manual.advance(seconds)
    return manual.run_due()


def due_in(manual, job):
    return (manual.get(job.id).run_at - manual.now).total_seconds()


def edit_running_job(manual, changes):
    """From inside a job, and as another process would, so that the job does not hear of it."""
    [job] = manual.store.get([current_job().id])
    assert manual.store.change([Edit(job, changes)])


def waiting(scheduler):
    """The values that the waiting jobs would note, in due order."""
    return [job.func_args.get("value") for job in scheduler.list_jobs("waiting")]
