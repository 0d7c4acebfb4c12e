"""`expire_after`."""

from datetime import timedelta

import pytest

from mistral_sched import JobExpired, Limit, Listener, Retry

from . import jobs
from .controls import START, controlled, default_only, noting, pass_time, waiting
from .harness import HOUR, begin, finish, started


class Expiries(Listener):
    number = 0

    def count(self, event, number):
        self.number += number * (event == "expired")


def outcomes(scheduler):
    return sorted(record.outcome for record in scheduler.history())


@pytest.mark.parametrize(("late", "ran"), [(9.5, ["a"]), (10, [])])
def test_expiry_counts_from_the_due_time(manual, journal, late, ran):
    job = manual.schedule(noting("a", after=100, expire_after=timedelta(seconds=10)))
    assert (job.expire_after, job.expires_at) == (10, START + timedelta(seconds=110))
    assert manual.get(job.id) == job

    assert pass_time(manual, 100 + late) == len(ran)

    assert (journal.values, manual.list_jobs()) == (ran, [])


def test_an_expired_job_leaves_a_record_and_has_no_result(manual):
    job = manual.schedule(noting("a", expire_after=10, keep=HOUR))
    manual.advance(20)

    for ask in (manual.result, manual.wait):
        with pytest.raises(JobExpired, match=job.id):
            ask(job.id)

    [record] = manual.history()
    assert (record.outcome, record.attempt, record.started_at) == ("expired", 0, None)
    assert (record.func_args, record.scheduled_at) == ({"value": "a"}, START)


def test_retries_do_not_put_off_expiry(manual, journal):
    retry = Retry(10, delay=4, backoff=1, max_delay=4)
    manual.schedule(controlled(jobs.fail, retry=retry, expire_after=10, keep=HOUR))

    assert [pass_time(manual, seconds) for seconds in (0, 4, 4, 2)] == [1, 1, 1, 0]

    [record] = manual.history()
    assert (record.outcome, [error.attempt for error in record.errors]) == ("expired", [1, 2, 3])


def test_a_job_whose_retry_would_be_too_late_expires_at_once(manual, journal, caplog):
    manual.schedule(controlled(jobs.fail, retry=Retry(delay=60), expire_after=30, keep=HOUR))
    manual.run_due()

    manual.schedule(noting("next", if_waiting="skip"))
    manual.run_due()

    assert (journal.values[-1], outcomes(manual)) == ("next", ["expired"])
    assert [r.levelname for r in caplog.records if "no time left" in r.message] == ["ERROR"]


def test_a_running_job_does_not_expire(manual, journal):
    journal.action = lambda: manual.advance(60)
    manual.schedule(controlled(jobs.act, expire_after=10, keep=HOUR))
    manual.run_due()
    assert outcomes(manual) == ["done"]


def test_a_failed_job_does_not_expire_and_a_retry_counts_afresh(manual, journal):
    job = manual.schedule(controlled(jobs.fail, expire_after=10))
    manual.run_due()
    pass_time(manual, HOUR)
    journal.gate.set()

    assert manual.retry(job.id)

    assert manual.get(job.id).expires_at == manual.now + timedelta(seconds=10)
    assert manual.run_due() == 1


def test_expiry_moves_with_a_rescheduled_job(manual, journal):
    job = manual.schedule(noting("a", after=5, expire_after=10))
    manual.reschedule(job.id, 100)
    assert [pass_time(manual, seconds) for seconds in (50, 55)] == [0, 1]


def test_jobs_expire_in_a_paused_queue(manual):
    manual.pause_queue("default")
    manual.schedule_many([noting(n, key=None, expire_after=10 + n) for n in range(3)])
    pass_time(manual, 11)
    assert waiting(manual) == [2]


def test_an_expired_job_lets_the_next_of_its_key_through(manual, journal):
    manual.pause_queue("paused")
    manual.schedule(noting("first", serial=True, queue="paused", expire_after=20))
    manual.schedule(noting("second", serial=True, expire_after=10))
    manual.schedule(noting("third", serial=True))

    pass_time(manual, 10)
    assert waiting(manual) == ["first", "third"]
    pass_time(manual, 10)

    assert journal.values == ["third"]


def test_a_job_is_not_skipped_for_one_that_has_expired(manual, journal):
    manual.schedule_many([noting(n, expire_after=10) for n in range(8)])
    manual.advance(10)

    manual.schedule(noting("new", if_waiting="skip"))
    manual.schedule(noting("skipped", if_waiting="skip"))
    manual.run_due()

    assert journal.values == ["new"]


def test_a_job_that_expires_behind_a_limit_uses_none_of_it(manual, journal):
    limit = Limit("api", rate=1, per=100)
    manual.schedule_many([noting(n, limit=limit, expire_after=10) for n in range(3)])
    manual.schedule(noting("last", limit=limit))
    manual.run_due()

    pass_time(manual, 10)
    assert waiting(manual) == ["last"]
    pass_time(manual, 90)

    assert journal.values == [0, "last"]


def test_each_tick_of_a_schedule_has_its_own_expiry(manual, journal):
    manual.add_recurring("n", noting("run", expire_after=10), every=100)

    assert pass_time(manual, 105) == 1
    assert pass_time(manual, 115) == 0
    assert manual.list_recurring()[0].last_run.outcome == "expired"
    assert pass_time(manual, 80) == 1


@pytest.mark.parametrize("times", [{"every": 60}, {"cron": "* * * * *"}])
@pytest.mark.parametrize(("late", "ran"), [(5, 1), (15, 0)])
def test_a_run_for_missed_ticks_expires_by_the_latest(manual, times, late, ran):
    manual.add_recurring("n", noting("run", expire_after=10), **times)
    assert pass_time(manual, 400 * 24 * HOUR + late) == ran


@default_only
def test_an_engine_removes_the_jobs_that_expire_as_they_wait(make, client, journal):
    counter = Expiries()
    engine = started(make(in_memory_workers=1, listeners=[counter]))
    running = begin(engine)
    job = noting("late", key=None, expire_after=0.2, keep=HOUR)
    stored = [engine.schedule(job), *client.schedule_many([job, job.options(queue="unserved")])]

    for each in stored:
        with pytest.raises(JobExpired):
            engine.result(each.id, jobs.PATIENCE)
    journal.gate.set()
    finish(engine, running)
    engine.stop(graceful=True)

    assert (journal.values, counter.number) == ([running.id], 3)
