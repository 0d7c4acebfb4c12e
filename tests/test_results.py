"""With many waiters, a check reads the jobs that have ended and not all that are awaited."""

import pytest

from mistral_sched import SchedulerJob, results
from mistral_sched.loop import Loop
from tests.support.manual import ManualClock, ManualEngine

WAITERS = 500


@pytest.fixture
def engine(url, monkeypatch):
    clock = ManualClock()
    monkeypatch.setattr(Loop, "start", lambda _: None)
    monkeypatch.setattr(results, "time", clock)
    engine = ManualEngine(url, clock)
    yield engine
    engine.crash()


@pytest.mark.any_store
@pytest.mark.parametrize(
    ("func_name", "count", "most_read"),
    [("time.time", 1, 1), ("time.time", 30, 30), ("json.loads", 1, WAITERS + 1)],
)
def test_waiters_hear_at_once(engine, monkeypatch, func_name, count, most_read):
    scheduler, store, read = engine.scheduler, engine.scheduler.store, []
    later = [SchedulerJob(3600, func_name="time.time", keep=60)] * WAITERS
    jobs = scheduler.schedule_many([SchedulerJob(func_name=func_name, keep=60)] * count + later)
    waiters = [scheduler.results.watch(job.id) for job in jobs]
    scheduler.results._check()
    while engine.turn() and scheduler.get(jobs[count - 1].id) and count > 1:
        pass
    monkeypatch.setattr(store, "get", lambda ids, get=store.get: read.extend(ids) or get(ids))

    scheduler.results._check()

    assert [waiter.done() for waiter in waiters] == [True] * count + [False] * WAITERS
    assert len(read) <= most_read


@pytest.mark.any_store
def test_a_job_that_leaves_no_record_is_noticed_a_little_later(engine):
    scheduler = engine.scheduler
    jobs = scheduler.schedule_many([SchedulerJob(3600, func_name="time.time")] * WAITERS)
    first, *_ = [scheduler.results.watch(job.id) for job in jobs]
    scheduler.results._check()
    scheduler.cancel(jobs[0].id)

    engine.clock.sleep(1)
    scheduler.results._check()

    assert first.done()
