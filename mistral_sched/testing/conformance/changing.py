"""`cancel`, `reschedule` and `purge`."""

from datetime import timedelta

import pytest

from mistral_sched import Retry, current_job
from mistral_sched.testing.waiting import wait_until

from . import jobs
from .controls import START, controlled, default_only, due_in, pass_time
from .harness import HOUR, begin, call, finish, ids, note, run_to_failure, started


def test_only_a_waiting_job_is_cancelled_or_moved(scheduler, client):
    running, failed = begin(scheduler), run_to_failure(scheduler, call(jobs.fail))
    waiting = scheduler.schedule(note(after=HOUR))
    every = [waiting.id, running.id, failed.id, "no such job"]

    assert [client.reschedule(id, run_at=START) for id in every] == [True, False, False, False]
    assert client.get(waiting.id).run_at == START
    assert [client.cancel(id) for id in every] == [True, False, False, False]
    assert not client.cancel(waiting.id)
    assert set(ids(client.list_jobs())) == {running.id, failed.id}


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_job_moved_earlier_runs_at_its_new_time(scheduler, client, journal, elsewhere):
    job = scheduler.schedule(note("moved", after=HOUR))
    assert (client if elsewhere else scheduler).reschedule(job.id, timedelta(seconds=0.05))
    finish(scheduler, job)
    assert journal.values == ["moved"]


def test_a_job_moved_later_runs_then_and_no_sooner(manual):
    job = manual.schedule(note(after=10))
    manual.reschedule(job.id, 60)
    assert due_in(manual, job) == 60
    assert [pass_time(manual, 59), pass_time(manual, 1)] == [0, 1]


def test_a_cancel_that_races_the_start_tells_the_truth(scheduler, client, journal):
    cancelled = set()
    for number in range(20):
        if client.cancel(scheduler.schedule(note(number, after=number / 1000)).id):
            cancelled.add(number)
    wait_until(lambda: not client.has_scheduled_jobs())
    assert cancelled.isdisjoint(journal.values)


@default_only
@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_running_job_is_told_to_stop_and_is_then_gone(make, client, journal, elsewhere):
    scheduler = started(make(captured_job_timeout=0.6 if elsewhere else HOUR))
    job = begin(scheduler, jobs.hold_until_told)
    assert (client if elsewhere else scheduler).cancel(job.id) is False
    finish(scheduler, job)
    assert journal.values == [job.id, "told to stop"]


@default_only
def test_a_cancelled_job_that_raises_unawares_is_not_retried(manual, client, journal):
    def be_cancelled_and_raise():
        client.cancel(current_job().id)
        jobs.fail()

    journal.action = be_cancelled_and_raise
    job = manual.schedule(controlled(jobs.act, retry=Retry(delay=HOUR)))
    manual.run_due()
    assert manual.get(job.id).state == "failed"

    journal.action = lambda: jobs.note("asked for")
    assert manual.retry(job.id)
    manual.run_due()
    assert journal.values == [1, "asked for"]


def test_a_job_that_waits_for_its_retry_can_be_cancelled(manual):
    job = manual.schedule(controlled(jobs.fail, retry=Retry()))
    manual.run_due()
    assert manual.cancel(job.id)
    assert pass_time(manual, HOUR) == 0


def test_purge_removes_the_failed_jobs_that_are_old_enough(manual):
    waiting = manual.schedule(note(after=HOUR))
    for _ in range(3):
        manual.schedule(call(jobs.fail))
        pass_time(manual, 60)
    assert [manual.purge(121), manual.purge(timedelta(seconds=120)), manual.purge()] == [0, 1, 2]
    assert ids(manual.list_jobs()) == [waiting.id]
