"""Records, results, progress and a schedule's last run."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal
from uuid import uuid4

import pytest

from mistral_sched import (
    JobCancelled,
    JobFailed,
    JobNotFound,
    Retry,
    SchedulerError,
    SchedulerJob,
    current_job,
)
from mistral_sched.testing.waiting import wait_until

from . import jobs
from .controls import START, controlled, default_only, edit_running_job, noting, pass_time
from .harness import HOUR, ids, run, started
from .jobs import PATIENCE


def echoing(value, keep=HOUR, **options):
    return controlled(jobs.echo, func_args={"value": value}, keep=keep, **options)


@default_only
def test_a_result_is_read_from_anywhere(make, client):
    value = {"name": "Zoë \U0001f600 '\\ \0", "rows": [1, 2.5, None]}
    job = client.schedule(echoing(value))
    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(client.result, job.id, PATIENCE)
        started(make(node_name="alpha"))
        assert waiter.result() == value

    [record] = client.history()
    assert (record.id, record.outcome, record.result, record.key) == (job.id, "done", value, "k")
    assert (record.attempt, record.node, record.func_name) == (1, "alpha", jobs.path(jobs.echo))
    assert record.started_at <= record.finished_at
    assert record.node_id


@default_only
def test_a_typed_call_and_its_result_keep_their_types(scheduler):
    order = uuid4()
    job = SchedulerJob.call(jobs.bill, order, Decimal("0.10"), Decimal("0.20")).options(keep=HOUR)
    stored = scheduler.schedule(job)
    assert scheduler.result(stored.id, PATIENCE) == jobs.Invoice(order, Decimal("0.30"))
    assert scheduler.history()[0].result == {"order": str(order), "total": "0.30"}


@default_only
def test_result_says_why_there_is_none(scheduler):
    plain = run(scheduler, noting(1))
    failed, later = scheduler.schedule_many(
        [controlled(jobs.fail, keep=HOUR), echoing(1, after=HOUR)]
    )
    with pytest.raises(JobNotFound, match="keep"):
        scheduler.result(plain.id)
    with pytest.raises(JobFailed, match="out of luck"):
        scheduler.result(failed.id, PATIENCE)
    with pytest.raises(TimeoutError):
        scheduler.result(later.id, 0.01)
    assert scheduler.cancel(later.id)
    with pytest.raises(JobCancelled):
        scheduler.result(later.id)
    assert [(r.id, r.outcome, r.started_at) for r in scheduler.history()] == [
        (later.id, "cancelled", None)
    ]


@default_only
def test_a_job_that_is_told_to_stop_is_recorded_as_cancelled(scheduler, journal):
    job = scheduler.schedule(controlled(jobs.hold_until_told, keep=HOUR))
    wait_until(lambda: journal.values)
    assert not scheduler.cancel(job.id)
    with pytest.raises(JobCancelled):
        scheduler.result(job.id, PATIENCE)


@default_only
def test_a_result_that_cannot_be_kept_does_not_repeat_its_job(make, client, journal):
    stored = client.schedule_many(
        [controlled(jobs.return_a_lock, keep=HOUR, retry=Retry(delay=0)), echoing("x" * 2000)]
    )
    started(make(max_job_size=1024))
    for job, reason in zip(stored, ("cannot be written as JSON", "larger than 1,024"), strict=True):
        with pytest.raises(SchedulerError, match=f"is done, but its result .*{reason}"):
            client.result(job.id, PATIENCE)
        [record] = client.history(id=job.id)
        assert (record.outcome, record.attempt, record.result) == ("done", 1, None)
    assert journal.values == ["ran"]


@default_only
def test_the_retention_of_the_process_that_ends_a_job_is_the_default(make, client):
    kept, unkept = client.schedule_many([echoing(1, keep=None), echoing(2, keep=0)])
    engine = started(make(finished_job_retention=HOUR))
    assert client.result(kept.id, PATIENCE) == 1
    with pytest.raises(JobNotFound):
        client.result(unkept.id, PATIENCE)
    for canceller in (client, engine):
        assert canceller.cancel(client.schedule(noting(3, after=HOUR)).id)
    assert [record.outcome for record in client.history()] == ["cancelled", "done"]


@default_only
def test_progress_reaches_the_store_while_the_job_runs(make, client):
    job = started(make(captured_job_timeout=3)).schedule(controlled(jobs.report_progress))
    wait_until(lambda: client.get(job.id).progress == {"done": 1000})


def test_history_is_filtered_exactly_and_comes_latest_first(manual):
    stored = []
    for job in (echoing(1, key="a"), echoing(2, key="A "), noting(3, key="a", keep=HOUR)):
        stored.append(manual.schedule(job))
        pass_time(manual, 1)
    first, second, third = ids(stored)

    assert ids(manual.history()) == [third, second, first]
    assert ids(manual.history(limit=1)) == [third]
    assert ids(manual.history(key="a")) == [third, first]
    assert ids(manual.history(func_name=jobs.echo)) == [second, first]
    assert ids(manual.history(key="a", func_name=jobs.path(jobs.echo))) == [first]
    assert manual.history(id=first, key="A ") == manual.history(id="no such id") == []
    assert manual.history(id=first)[0].finished_at == START + timedelta(seconds=1)


def test_a_record_expires_and_is_purged_in_batches(manual):
    *brief, lasting = manual.schedule_many([echoing(1, keep=10)] * 3 + [echoing(2)])
    manual.run_due()
    manual.advance(9)
    assert (manual.store.purge(2), manual.result(brief[0].id)) == (0, 1)
    manual.advance(2)
    assert ids(manual.history()) == [lasting.id]
    assert [manual.store.purge(2) for _ in range(3)] == [2, 1, 0]
    assert manual.result(lasting.id) == 2


def test_an_attempt_that_has_lost_its_job_leaves_no_record(manual, journal):
    def lose_the_job_once():
        if current_job().attempt == 1:
            edit_running_job(manual, {"captured_at": None, "owner": None, "crashes": 1})

    journal.action = lose_the_job_once
    manual.schedule(controlled(jobs.act, keep=HOUR))
    assert manual.run_due() == 2
    assert [record.attempt for record in manual.history()] == [2]


def test_a_schedule_shows_how_its_last_run_ended(manual, journal):
    def last_run():
        return manual.list_recurring()[0].last_run

    manual.add_recurring("nightly", controlled(jobs.fail), every=60)
    assert last_run() is None
    pass_time(manual, 60)
    assert (last_run().outcome, last_run().error) == ("failed", "RuntimeError: out of luck")

    manual.add_recurring("nightly", echoing(7), every=60)
    pass_time(manual, 60)
    assert (last_run().outcome, last_run().result) == ("done", 7)
    assert ids(manual.history(recurring="nightly")) == [last_run().id]

    manual.remove_recurring("nightly")
    manual.add_recurring("nightly", echoing(7), every=60)
    assert last_run() is None
