"""`retry` and `timeout`."""

import logging
from datetime import timedelta

import pytest

from mistral_sched import Retry, current_job
from mistral_sched.testing.waiting import wait_until

from . import jobs
from .controls import controlled, default_only, due_in, noting, pass_time
from .harness import HOUR, failure_of, finish, note, run, run_to_failure, started


def test_waits_grow_to_the_cap_and_then_the_job_is_kept_as_failed(manual, journal):
    retry = Retry(attempts=5, delay=10, backoff=3, max_delay=timedelta(seconds=200))
    job = manual.schedule(controlled(jobs.fail, retry=retry))
    manual.run_due()
    for least, most in [(10, 12.5), (30, 37.5), (90, 112.5), (200, 200)]:
        wait = due_in(manual, job)
        assert least - 0.001 <= wait <= most
        assert "out of luck" in manual.get(job.id).error
        assert [pass_time(manual, wait - 0.01), pass_time(manual, 0.02)] == [0, 1]

    assert pass_time(manual, HOUR) == 0
    kept = manual.get(job.id)
    assert (kept.state, kept.failures, journal.values) == ("failed", 5, [1, 2, 3, 4, 5])


@pytest.mark.parametrize(("delay", "cap"), [(HOUR - 1, HOUR), (2 * HOUR, 2 * HOUR)])
def test_the_cap_is_an_hour_unless_the_delay_is_longer(manual, delay, cap):
    job = manual.schedule(controlled(jobs.fail, retry=Retry(delay=delay)))
    manual.run_due()
    pass_time(manual, cap)
    assert due_in(manual, job) == cap


def test_jobs_that_fail_together_are_not_retried_together(manual):
    stored = manual.schedule_many([controlled(jobs.fail, retry=Retry(delay=100))] * 3)
    manual.run_due()
    assert len({due_in(manual, job) for job in stored}) > 1


def test_retry_gives_a_failed_job_all_its_attempts_again(manual, journal):
    job = manual.schedule(controlled(jobs.fail, retry=Retry(attempts=2, delay=0)))
    manual.run_due()
    assert manual.retry(job.id)
    manual.run_due()
    assert (journal.values, manual.get(job.id).failures) == ([1, 2, 3, 4], 2)


@default_only
def test_a_retry_fires_from_the_timer(make, journal):
    def succeed_at_the_third_attempt():
        jobs.note(current_job().attempt)
        assert current_job().attempt == 3

    journal.action = succeed_at_the_third_attempt
    scheduler = started(make(heartbeat_interval=HOUR / 2))
    run(scheduler, controlled(jobs.act, retry=Retry(attempts=5, delay=0.02)))
    assert journal.values == [1, 2, 3]


def test_a_timeout_tells_the_job_to_stop_and_counts_as_a_failure(manual, journal):
    def dawdle():
        for _ in range(2):
            manual.advance(3)
            jobs.note(current_job().should_stop)

    journal.action = dawdle
    job = manual.schedule(controlled(jobs.act, timeout=5, retry=Retry(attempts=2, delay=0)))
    manual.run_due()
    kept = manual.get(job.id)
    assert (kept.state, kept.failures, kept.error) == ("failed", 2, "timed out after 5 s")
    assert journal.values == [False, True] * 2


def test_the_wait_before_a_job_starts_is_no_part_of_its_timeout(manual, journal):
    journal.action = lambda: manual.advance(4)
    manual.schedule(controlled(jobs.act, timeout=5))
    pass_time(manual, HOUR)
    assert manual.list_jobs() == []


@default_only
def test_stuck_threads_get_stand_ins_up_to_a_limit(make, journal, caplog):
    scheduler = started(make(in_memory_workers=1))
    stuck = controlled(jobs.hold, timeout=0.02)
    first = run_to_failure(scheduler, stuck)
    run(scheduler, note("on the stand-in"))
    assert "workers are left" not in caplog.text

    run_to_failure(scheduler, stuck)
    (record,) = [record for record in caplog.records if "workers are left" in record.message]
    assert record.levelno == logging.ERROR
    late = scheduler.schedule(note("late"))
    with pytest.raises(TimeoutError):
        scheduler.wait(late.id, 0.2)

    journal.gate.set()
    finish(scheduler, late)
    assert scheduler.get(first.id).state == "failed", "returning late is no success"


@default_only
def test_a_serial_job_that_has_timed_out_keeps_its_key_until_it_returns(scheduler, journal, caplog):
    stuck, after = scheduler.schedule_many(
        [controlled(jobs.hold, serial=True, timeout=0.02), noting("next", serial=True)]
    )
    wait_until(lambda: "keeps its key" in caplog.text)
    with pytest.raises(TimeoutError):
        scheduler.wait(after.id, 0.3)

    journal.gate.set()
    assert "timed out" in failure_of(scheduler, stuck).error
    finish(scheduler, after)
