"""Fixtures and shorthands for the job controls, which only the default scheduler has."""

from contextlib import closing
from dataclasses import replace
from datetime import datetime, timezone

import pytest

from mistral_sched.config.settings import load_settings
from mistral_sched.stores import open_store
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


def require(url, part):
    """Skip the test on a store that lacks an optional part."""
    with closing(open_store(url, load_settings())) as store:
        if getattr(store, part) is None:
            pytest.skip(f"this store has no {part}")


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


def waiting(scheduler):
    """The values that the waiting jobs would note, in due order."""
    return [job.func_args.get("value") for job in scheduler.list_jobs("waiting")]
