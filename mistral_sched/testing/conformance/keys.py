"""`if_waiting` and `serial`."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mistral_sched import Retry, current_job

from . import jobs
from .controls import controlled, default_only, noting, pass_time, waiting
from .harness import HOUR, finish, run, started

merging = pytest.mark.parametrize("if_waiting", ["skip", "replace"])


def test_a_skipped_job_returns_the_one_that_waits(manual):
    first = manual.schedule(noting("first", after=60))
    skipped = manual.schedule(noting("second", if_waiting="skip"))
    assert (skipped.id, skipped.run_at) == (first.id, first.run_at)
    assert waiting(manual) == ["first"]


def test_replacing_debounces(manual, journal):
    manual.schedule_many([noting("plain", after=10)] * 2)
    for number in range(3):
        manual.schedule(noting(number, after=10, if_waiting="replace"))
        pass_time(manual, 9)
    pass_time(manual, HOUR)
    assert journal.values == [2]


@pytest.mark.parametrize(
    ("batch", "left"),
    [
        ("skip skip", [0]),
        ("skip add", [1]),
        ("add replace skip", [1]),
        ("replace skip replace", [2]),
    ],
)
def test_a_batch_is_judged_in_order_after_its_plain_jobs(manual, batch, left):
    manual.schedule_many(noting(n, if_waiting=how) for n, how in enumerate(batch.split()))
    assert waiting(manual) == left


@pytest.mark.parametrize(
    "controls", [{"if_waiting": "skip"}, {"if_waiting": "replace"}, {"serial": True}], ids=str
)
def test_controls_compare_keys_exactly(manual, controls):
    for key in ("a", "A", "a ", "á", ""):
        manual.schedule(noting(key, key=key, **controls))
    assert [job.blocked for job in manual.list_jobs()] == [False] * 5


@merging
def test_running_and_failed_jobs_do_not_count(manual, journal, if_waiting):
    journal.action = lambda: manual.schedule(noting("new", after=1, if_waiting=if_waiting))
    failed, _ = manual.schedule_many([controlled(jobs.fail), controlled(jobs.act)])
    manual.run_due()
    assert (waiting(manual), manual.get(failed.id).state) == (["new"], "failed")


@pytest.mark.parametrize(("if_waiting", "left"), [("skip", None), ("replace", "new")])
def test_a_job_that_waits_for_its_retry_counts_as_waiting(manual, if_waiting, left):
    manual.schedule(controlled(jobs.fail, retry=Retry()))
    manual.run_due()
    manual.schedule(noting("new", if_waiting=if_waiting))
    assert waiting(manual) == [left]


@merging
@pytest.mark.parametrize("serial", [False, True])
def test_a_retried_job_is_not_merged_with_one_that_waits(manual, journal, if_waiting, serial):
    controls = {"if_waiting": if_waiting, "serial": serial}

    def add_another_and_fail_once():
        jobs.note(attempt := current_job().attempt)
        if attempt == 1:
            manual.schedule(noting("other", after=60, **controls))
            raise RuntimeError

    journal.action = add_another_and_fail_once
    manual.schedule(controlled(jobs.act, retry=Retry(), **controls))
    manual.run_due()
    pass_time(manual, 60)
    assert (journal.values, manual.list_jobs()) == ([1, 2, "other"], [])


@default_only
@merging
def test_racing_schedulers_leave_one_job(make, client, if_waiting):
    def race(scheduler):
        job = noting("raced", after=HOUR, if_waiting=if_waiting)
        return {scheduler.schedule(job).id for _ in range(5)}

    with ThreadPoolExecutor(4) as pool:
        returned = set().union(*pool.map(race, [make() for _ in range(4)]))
    assert waiting(client) == ["raced"]
    assert len(returned) == (1 if if_waiting == "skip" else 20)


def test_serial_jobs_run_in_due_order_whatever_their_priority_or_queue(manual, journal):
    manual.schedule(noting(3, after=3, serial=True, priority=100))
    manual.schedule(noting(1, after=1, serial=True, queue="other"))
    manual.schedule(noting(2, after=2, serial=True))
    assert [job.blocked for job in manual.list_jobs()] == [False, True, True]
    pass_time(manual, 3)
    assert journal.values == [1, 2, 3]


@pytest.mark.parametrize("change", ["cancel", "postpone", "overtake"])
def test_the_turn_follows_a_change(manual, change):
    first, second = manual.schedule_many(noting(n, after=n, serial=True) for n in (10, 20))
    if change == "cancel":
        assert manual.cancel(first.id)
    else:
        assert manual.reschedule(*((first.id, 30) if change == "postpone" else (second.id, 5)))
    assert [job.id for job in manual.list_jobs() if not job.blocked] == [second.id]


def test_a_failed_serial_job_frees_its_key_and_queues_again_if_retried(manual, journal):
    failed = manual.schedule(controlled(jobs.fail, serial=True))

    def retry_the_other():
        manual.retry(failed.id)
        jobs.note(manual.get(failed.id).blocked)

    journal.action = retry_the_other
    manual.schedule(controlled(jobs.act, serial=True))
    manual.run_due()
    assert journal.values == [1, True, 2]


def test_a_serial_job_that_waits_for_its_retry_lets_earlier_ones_pass(manual, journal):
    manual.schedule(controlled(jobs.fail, serial=True, retry=Retry(attempts=2, delay=10)))
    manual.schedule_many(noting(f"at {n}", after=n, serial=True) for n in (5, 20))
    manual.run_due()
    pass_time(manual, 20)
    assert journal.values == [1, "at 5", 2, "at 20"]


@default_only
def test_serial_jobs_take_turns_across_engines_with_no_help_from_heartbeats(make, journal):
    def take_a_moment():
        jobs.note(current_job().id)
        time.sleep(0.005)
        jobs.note(current_job().id)

    journal.action = take_a_moment
    engines = [started(make(heartbeat_interval=HOUR / 2)) for _ in range(2)]
    stored = [engines[n % 2].schedule(controlled(jobs.act, serial=True)) for n in range(10)]
    finish(engines[0], *stored)
    assert journal.values[::2] == journal.values[1::2]
    assert sorted(journal.values[::2]) == sorted(job.id for job in stored)


@default_only
def test_three_batches_of_blocked_jobs_do_not_hold_up_a_runnable_one(make, client, journal):
    head = client.schedule(controlled(jobs.hold, serial=True))
    blocked = client.schedule_many(noting(n, serial=True) for n in range(9))
    free = client.schedule(noting("free", key="other", serial=True))
    scheduler = started(make(batch_size=3, in_memory_workers=2, max_in_memory_jobs=3))
    finish(scheduler, free)
    run(scheduler, noting("not serial"))
    assert set(journal.values) <= {head.id, "free", "not serial"}

    journal.gate.set()
    finish(scheduler, *blocked)
    assert journal.values[3:] == list(range(9))
