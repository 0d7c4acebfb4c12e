"""Every outcome reaches the store, even if a part of it is refused or a reply is lost."""

import logging

import pytest

from mistral_sched import (
    InvalidJob,
    Retry,
    RetryAfter,
    SchedulerError,
    SchedulerJob,
    StoreUnavailable,
)
from tests.support.servers import connect

pytestmark = pytest.mark.any_store


def text_of(size):
    return "x" * size


def fail(message="broken"):
    raise ValueError(message)


def postpone():
    raise RetryAfter(100)


def run_all(engine, *jobs):
    stored = engine.scheduler.schedule_many(jobs)
    engine.find_work()
    while engine.run_job():
        pass
    return stored


def test_a_mixed_batch_is_one_write(start_engine, monkeypatch):
    engine = start_engine()
    run_all(
        engine,
        SchedulerJob.call(text_of, 1),
        SchedulerJob.call(text_of, 1).options(keep=60),
        SchedulerJob.call(fail),
        SchedulerJob.call(fail).options(retry=Retry(2, delay=50)),
        SchedulerJob.call(postpone),
    )
    store, sizes = engine.scheduler.store, []
    change = store.change
    monkeypatch.setattr(
        store, "change", lambda edits, *_, **__: sizes.append(len(edits)) or change(edits)
    )

    engine.record()

    assert sizes == [5]
    left = [(job.state, job.failures) for job in engine.scheduler.list_jobs()]
    assert left == [("failed", 1), ("waiting", 1), ("waiting", 0)]
    assert [record.result for record in engine.scheduler.history()] == ["x"]


@pytest.mark.parametrize(("function", "left"), [(fail, ["failed"]), (postpone, [])])
def test_a_cancel_that_the_engine_has_not_heard_of_is_obeyed(start_engine, client, function, left):
    engine = start_engine()
    [stored] = run_all(engine, SchedulerJob.call(function).options(retry=Retry(2, delay=0)))
    assert not client.cancel(stored.id)

    engine.record()

    assert [job.state for job in client.list_jobs()] == left


def test_a_failure_whose_reply_was_lost_is_counted_and_logged_once(
    start_engine, monkeypatch, caplog
):
    engine = start_engine()
    [stored] = run_all(engine, SchedulerJob.call(fail))
    store = engine.scheduler.store
    change = store.change

    def lose_the_reply(edits, *_, **__):
        change(edits)
        raise StoreUnavailable("no reply")

    with monkeypatch.context() as outage:
        outage.setattr(store, "change", lose_the_reply)
        with pytest.raises(StoreUnavailable):
            engine.record()
    engine.record()

    assert engine.scheduler.get(stored.id).failures == 1
    assert [r.levelno for r in caplog.records if stored.id in r.getMessage()] == [logging.ERROR]


@pytest.mark.stores("etcd")
def test_a_job_whose_result_is_too_large_for_the_store_is_done(start_engine):
    engine = start_engine(max_job_size=10**7)
    jobs = [SchedulerJob.call(text_of, size).options(keep=60) for size in (1, 3_000_000, 2)]
    before, large, after = run_all(engine, *jobs)

    engine.record()

    scheduler = engine.scheduler
    assert [scheduler.result(job.id, 0) for job in (before, after)] == ["x", "xx"]
    with pytest.raises(SchedulerError, match=r"is done, but .* larger than the store allows"):
        scheduler.result(large.id, 0)


@pytest.mark.stores("mysql")
def test_an_error_that_the_character_set_refuses_is_escaped(url, start_engine):
    with connect(url) as admin:
        admin.exec_driver_sql("ALTER TABLE scheduled_jobs MODIFY error TEXT CHARACTER SET latin1")
    engine = start_engine()
    stored = run_all(engine, SchedulerJob.call(fail, "😀"), SchedulerJob.call(fail, "plain"))

    engine.record()

    errors = [engine.scheduler.get(job.id).error.rpartition(" ")[2] for job in stored]
    assert errors == ["\\U0001f600", "plain"]


@pytest.mark.stores("sqlite")
def test_a_schedule_whose_run_the_store_refuses_shows_why(start_engine, monkeypatch):
    engine = start_engine()
    engine.scheduler.add_recurring("n", SchedulerJob.call(text_of, 1), every=1)
    store = engine.scheduler.store
    change = store.change

    def refuse_inserts(edits, *_, **__):
        if any(edit.inserts for edit in edits):
            raise InvalidJob("too large")
        return change(edits)

    monkeypatch.setattr(store, "change", refuse_inserts)
    engine.clock.sleep(1)

    engine.turn()

    assert engine.scheduler.list_recurring()[0].error == "too large"
    assert not engine.engine.captures.valid()
