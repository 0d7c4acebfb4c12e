"""The one thing that workers need of a store."""

import contextlib

import pytest

from mistral_sched import SchedulerJob
from mistral_sched.records import Edit, State
from tests.support.manual import ManualClock, ManualEngine


@pytest.fixture
def scheduler(url):
    engine = ManualEngine(url, ManualClock())
    with contextlib.closing(engine.scheduler.store):
        yield engine.scheduler


def job(run_after=1, **controls):
    return SchedulerJob(run_after, func_name="os.getpid", **controls)


def claim(store, worker, ids, ahead):
    return store.capture(worker, ids, ahead, from_anyone=True)


def test_the_first_worker_to_claim_a_due_job_has_it(scheduler):
    store, stored = scheduler.store, scheduler.schedule(job())
    engine = scheduler.get(stored.id).owner
    assert claim(store, "first", [stored.id], 0.5) == []

    [captured] = claim(store, "first", [stored.id, "no such job"], 2)

    assert (captured.owner, captured.token, captured.attempt, captured.crashes) == (
        "first",
        1,
        1,
        0,
    )
    assert claim(store, "first", [stored.id], 2) == [captured]
    assert claim(store, "second", [stored.id], 2) == []
    assert store.capture(engine, [stored.id], 2) == []
    assert [found.owner for found in store.get([stored.id])] == ["first"]
    assert store.change([Edit(captured, None)]) == {stored.id}


def test_a_job_with_no_owner_can_be_claimed_unless_held_or_failed(scheduler):
    store = scheduler.store
    first, second = (scheduler.schedule(job(n, key="k", serial=True)).id for n in (1, 2))

    [captured] = claim(store, "worker", [first, second], 5)

    assert captured.id == first
    failed = {"state": State.FAILED, "owner": None, "captured_at": None}
    assert store.change([Edit(captured, failed)])
    assert claim(store, "worker", [first], 5) == []
