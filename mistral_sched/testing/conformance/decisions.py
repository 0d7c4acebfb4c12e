"""`RetryAfter` and `GiveUp`."""

from mistral_sched import Retry, RetryAfter, current_job

from . import jobs
from .controls import controlled, default_only, due_in, edit_running_job, noting, pass_time
from .harness import HOUR, run_to_failure, started


def postponing(seconds, times, **options):
    return controlled(jobs.postpone, func_args={"seconds": seconds, "times": times}, **options)


@default_only
def test_a_job_may_postpone_itself_more_often_than_it_may_crash(make):
    scheduler = started(make(max_deliveries=1))
    job = scheduler.schedule(postponing(0.01, times=4, keep=HOUR))
    assert scheduler.result(job.id, jobs.PATIENCE) == 5


def test_retry_after_waits_that_long_and_uses_no_retry(manual, journal):
    def postpone_then_fail():
        if current_job().attempt <= 2:
            raise RetryAfter(30)
        jobs.fail()

    journal.action = postpone_then_fail
    job = manual.schedule(controlled(jobs.act, retry=Retry(attempts=2, delay=0)))
    manual.run_due()
    assert (due_in(manual, job), manual.get(job.id).failures) == (30, 0)
    assert [pass_time(manual, seconds) for seconds in (29.9, 0.2, 30.1)] == [0, 1, 2]
    assert (journal.values, manual.get(job.id).state) == ([3, 4], "failed")


def test_a_serial_job_that_is_postponed_keeps_its_place(manual, journal):
    manual.schedule_many([postponing(30, times=1, serial=True), noting("second", serial=True)])
    manual.run_due()
    manual.schedule(noting("third", serial=True))
    assert [pass_time(manual, 29), pass_time(manual, 2)] == [0, 3]
    assert journal.values == [1, 2, "second", "third"]


def test_a_cancelled_job_is_not_postponed(manual, journal):
    def cancel_and_postpone():
        edit_running_job(manual, {"cancelled": True})
        raise RetryAfter(HOUR)

    journal.action = cancel_and_postpone
    manual.schedule(controlled(jobs.act, keep=HOUR))
    assert (manual.run_due(), manual.list_jobs()) == (1, [])
    assert manual.history()[0].outcome == "cancelled"


@default_only
def test_give_up_fails_a_job_whatever_retries_are_left(scheduler, journal):
    kept = run_to_failure(scheduler, controlled(jobs.give_up, retry=Retry(attempts=5, delay=0)))
    assert journal.values == [1]
    assert kept.error.rstrip().endswith("410 Gone")
