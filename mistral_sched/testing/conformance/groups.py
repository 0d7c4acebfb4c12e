"""`cancel_all` and `retry_all`."""

import pytest

from mistral_sched import InvalidJob, Limit, SchedulerJob
from mistral_sched.testing.waiting import wait_until

from . import jobs
from .controls import controlled, default_only, noting, pass_time, waiting
from .harness import HOUR, failure_of, finish


def test_a_group_needs_a_filter(manual):
    for change in (manual.cancel_all, manual.retry_all):
        with pytest.raises(InvalidJob, match="a key, a queue or a function"):
            change()


@pytest.mark.parametrize(
    ("filters", "left"),
    [
        ({"key": "a"}, [3, 4]),
        ({"queue": "mail"}, [1, 4]),
        ({"func_name": jobs.note}, [4]),
        ({"key": "a", "queue": "mail"}, [1, 3, 4]),
        ({"key": "a%"}, [1, 2, 3, 4]),
    ],
)
def test_cancel_all_takes_what_matches_every_filter(manual, filters, left):
    manual.add_recurring("spared", noting(0, key="a", queue="mail"), every=HOUR)
    manual.schedule_many(
        [
            noting(1, after=1, key="a"),
            noting(2, after=2, key="a", queue="mail", serial=True),
            noting(3, after=3, key="A", queue="mail", limit=Limit("l", concurrent=1)),
            controlled(jobs.echo, after=4, key="a ", func_args={"value": 4}),
        ]
    )
    assert manual.cancel_all(**filters) == 4 - len(left)
    assert (waiting(manual), len(manual.list_recurring())) == (left, 1)


def test_cancel_all_spans_batches_and_leaves_records(manual):
    plain = SchedulerJob(HOUR, func_name=jobs.note)
    *_, kept = manual.schedule_many([plain] * 1100 + [noting(1, after=HOUR, keep=HOUR)])
    assert manual.cancel_all(queue="default") == 1101
    assert not manual.has_scheduled_jobs()
    assert [(r.id, r.outcome, r.key) for r in manual.history()] == [(kept.id, "cancelled", "k")]


def test_cancel_all_passes_on_the_turn_of_a_key(manual, journal):
    manual.schedule_many([controlled(jobs.echo, serial=True), noting("next", serial=True)])
    assert manual.cancel_all(func_name=jobs.echo) == 1
    assert (pass_time(manual, 0), journal.values) == (1, ["next"])


@default_only
def test_cancel_all_tells_running_jobs_to_stop_and_spares_failed_ones(scheduler, journal):
    failed = failure_of(scheduler, scheduler.schedule(controlled(jobs.fail)))
    running, _ = scheduler.schedule_many([controlled(jobs.hold_until_told), noting(1, after=HOUR)])
    wait_until(lambda: running.id in journal.values)
    assert scheduler.cancel_all(key="k") == 1
    finish(scheduler, running)
    assert (journal.values[-1], scheduler.list_jobs()) == ("told to stop", [failed])


@default_only
def test_retry_all_runs_the_failed_jobs_that_match(scheduler, client, journal):
    *chosen, other = scheduler.schedule_many(
        [
            controlled(jobs.fail),
            controlled(jobs.fail, serial=True),
            controlled(jobs.fail, limit=Limit("l", concurrent=1)),
            controlled(jobs.fail, key="other"),
        ]
    )
    for job in (*chosen, other):
        failure_of(scheduler, job)
    later = scheduler.schedule(noting(1, after=HOUR))
    journal.gate.set()
    assert client.retry_all(key="k") == 3
    finish(scheduler, *chosen)
    assert {job.id: job.state for job in client.list_jobs()} == {
        other.id: "failed",
        later.id: "waiting",
    }
