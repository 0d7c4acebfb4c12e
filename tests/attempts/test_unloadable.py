"""An engine revives the jobs that others could not load, and never one that it could not."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mistral_sched import SchedulerJob
from tests.support.manual import ManualClock, ManualEngine

pytestmark = pytest.mark.any_store

POLL = 1


@pytest.fixture
def engine(url):
    engine = ManualEngine(url, ManualClock(), fixed_delay=POLL)
    engine.turn()
    yield engine
    engine.stop()


@pytest.fixture
def job(engine):
    """It has failed to load, and the store has yet to hear of it."""
    job = engine.scheduler.schedule(SchedulerJob(func_name="no_such_module.function"))
    engine.find_work()
    assert engine.run_job()
    engine.clock.sleep(POLL)
    return job


def test_a_poll_just_after_the_failure_is_written_leaves_it(engine, job, monkeypatch):
    store = engine.scheduler._store
    fail = store.fail

    def fail_and_poll(*arguments):
        written = fail(*arguments)
        engine.find_work()
        return written

    monkeypatch.setattr(store, "fail", fail_and_poll)
    engine.record()

    assert engine.scheduler.get(job.id).state == "failed"


def test_a_poll_that_is_under_way_when_the_job_fails_leaves_it(engine, job, monkeypatch):
    store, reviving, recorded = engine.scheduler._store, threading.Event(), threading.Event()
    revive = store.revive

    def revive_slowly(*arguments):
        reviving.set()
        recorded.wait(0.5)  # in vain, if the failure waits for this call as it should
        return revive(*arguments)

    monkeypatch.setattr(store, "revive", revive_slowly)
    with ThreadPoolExecutor(1) as thread:
        polling = thread.submit(engine.find_work)
        assert reviving.wait(30)
        engine.record()
        recorded.set()
        polling.result()

    assert engine.scheduler.get(job.id).state == "failed"
