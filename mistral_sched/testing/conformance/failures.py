"""A job that fails is kept, and runs again only when asked to."""

import time

import pytest

from mistral_sched import JobFailed
from mistral_sched.testing.waiting import wait_until

from . import jobs
from .harness import (
    HOUR,
    begin,
    but_for_renewals,
    call,
    failure_of,
    finish,
    ids,
    note,
    run,
    run_to_failure,
    started,
)


def test_a_job_that_raises_is_kept_with_its_traceback_and_not_run_again(scheduler, journal):
    job = scheduler.schedule(call(jobs.fail, message="é😀 \0 \ud800 " + "x" * 100_000 + " end"))
    with pytest.raises(JobFailed) as raised:
        finish(scheduler, job)
    scheduler.stop(graceful=True)
    run(started(scheduler), note("next"))

    kept = scheduler.get(job.id)
    assert (raised.value.job_id, raised.value.error) == (job.id, kept.error)
    assert kept.error.startswith("Traceback")
    assert "RuntimeError: é😀" in kept.error
    assert kept.error.endswith("x end")
    assert (kept.state, kept.func_args) == ("failed", job.func_args)
    assert journal.values == [1, "next"]


def test_retry_runs_a_failed_job_again(scheduler, scheduler_type, make, journal):
    job = run_to_failure(scheduler, call(jobs.fail))
    assert scheduler.retry(job.id) is True
    assert failure_of(scheduler, job).failed_at > job.failed_at

    journal.gate.set()
    assert make().retry(job.id) is True
    finish(scheduler, job)
    assert scheduler.retry(job.id) is False
    # The legacy table has no column to count attempts in.
    assert journal.values == ([1, 1, 1] if scheduler_type == "legacy" else [1, 2, 3])


def test_a_retried_job_waits_like_any_other(scheduler):
    job = run_to_failure(scheduler, call(jobs.fail, key="k"))
    scheduler.stop(graceful=True)

    assert [scheduler.retry(job.id), scheduler.retry(job.id)] == [True, False]
    retried = scheduler.get(job.id)
    assert (retried.state, retried.error, retried.failed_at) == ("waiting", None, None)
    assert scheduler.has_scheduled_jobs(key="k", processing=False)


def test_retry_leaves_waiting_and_running_jobs_alone(scheduler):
    stored = [begin(scheduler), scheduler.schedule(note(after=HOUR))]
    before = scheduler.list_jobs()

    assert [scheduler.retry(job.id) for job in stored] == [False, False]
    assert but_for_renewals(scheduler.list_jobs()) == but_for_renewals(before)


def test_only_failed_jobs_are_purged_and_only_after_their_retention(make):
    retention = 0.25
    scheduler = started(make(failed_job_retention=retention, fixed_delay=0.05))
    others = [begin(scheduler), scheduler.schedule(note(after=HOUR))]
    began = time.monotonic()
    job = scheduler.schedule(call(jobs.fail))
    wait_until(lambda: scheduler.get(job.id) is None, message="the purge")

    assert time.monotonic() - began >= retention
    assert ids(scheduler.list_jobs()) == ids(others)


def test_a_purge_keeps_to_its_filters(scheduler):
    kept, *_ = (
        run_to_failure(scheduler, call(name).options(key=key))
        for name, key in [("gone.a", "k"), ("gone.b", "k"), ("gone.a", "other")]
    )

    assert scheduler.purge(queue="other") == scheduler.purge(HOUR, key="k") == 0
    assert scheduler.purge(func_name="gone.b") == scheduler.purge(key="other") == 1
    assert ids(scheduler.list_jobs()) == [kept.id]


def test_a_job_whose_code_is_missing_fails_without_counting_an_attempt(scheduler):
    job = run_to_failure(scheduler, call("no_such_module.function"))

    assert "no_such_module.function" in job.error
    assert (job.state, job.attempt) == ("failed", 0)


def test_an_engine_refuses_a_stored_job_outside_its_allowed_modules(client, make, journal):
    job = client.schedule(note("ran"))
    strict = started(make(allowed_modules=["elsewhere"]))
    assert "allowed_modules" in failure_of(strict, job).error
    assert journal.values == []
    strict.stop(graceful=True)

    assert client.retry(job.id)
    finish(started(make(allowed_modules=[jobs.__name__])), job)
    assert journal.values == ["ran"]
