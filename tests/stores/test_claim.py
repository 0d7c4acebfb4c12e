"""The one thing that workers need of a store."""

import contextlib

import pytest

from mistral_sched import SchedulerJob
from mistral_sched.records import Failure
from tests.support.manual import ManualClock, ManualEngine


@pytest.fixture
def scheduler(url):
    engine = ManualEngine(url, ManualClock())
    with contextlib.closing(engine.scheduler.store):
        yield engine.scheduler


def job(run_after=1, **controls):
    return SchedulerJob(run_after, func_name="os.getpid", **controls)


def test_the_first_worker_to_claim_a_due_job_has_it(scheduler):
    store, stored = scheduler.store, scheduler.schedule(job())
    engine = scheduler.get(stored.id).owner
    assert store.claim("first", [stored.id], 0.5) == []

    [capture] = store.claim("first", [stored.id, "no such job"], 2)

    assert (capture.owner, capture.attempt, capture.crashes) == ("first", 1, 0)
    assert store.claim("first", [stored.id], 2) == [capture]
    assert store.claim("second", [stored.id], 2) == []
    assert store.capture(engine, [stored.id], 2) == []
    assert store.owned(engine, [stored.id]) == []
    assert store.complete([capture]) == {stored.id}


def test_a_job_with_no_owner_can_be_claimed_unless_blocked_or_failed(scheduler):
    store = scheduler.store
    first, second = (scheduler.schedule(job(n, key="k", serial=True)).id for n in (1, 2))

    [capture] = store.claim("worker", [first, second], 5)

    assert capture.id == first
    assert store.fail(capture, Failure("no good"))
    assert store.claim("worker", [first], 5) == []
