"""What is kept of a job's failed attempts, what its record has, and who is told."""

import json
from datetime import datetime, timedelta, timezone

import pytest

from mistral_sched import GiveUp, JobUnloadable, Listener, Retry, SchedulerJob
from mistral_sched.testing.waiting import wait_until

from . import jobs
from .controls import START, controlled, default_only, pass_time
from .harness import HOUR, call, failure_of, run, started

LARGE = "x" * 20_000


class Alerts(Listener):
    def __init__(self):
        self.seen = []

    def failed(self, job, exception):
        self.seen.append((job, exception))


def failing(message="out of luck", **options):
    return controlled(jobs.fail, func_args={"message": message}, **options)


def test_errors_has_the_last_ten_failed_attempts(manual):
    job = manual.schedule(failing(retry=Retry(12, delay=5, backoff=1, max_delay=5)))
    assert job.errors == []
    for seconds in (0, *[5] * 11):
        pass_time(manual, seconds)

    stored = manual.get(job.id)

    assert [error.attempt for error in stored.errors] == [*range(3, 13)]
    assert stored.errors[0].failed_at == START + timedelta(seconds=10)
    last = stored.errors[-1]
    assert (last.traceback, last.failed_at) == (stored.error, stored.failed_at)
    assert (last.node, last.exception_class) == (manual.settings.node_name, "RuntimeError")


@pytest.mark.parametrize("message", ["small", LARGE], ids=len)
@pytest.mark.parametrize("outcome", ["done", "cancelled"])
def test_a_record_keeps_the_arguments_and_the_errors(manual, journal, outcome, message):
    job = manual.schedule(failing(message, after=7, keep=HOUR))
    pass_time(manual, 7)
    [error] = manual.get(job.id).errors
    journal.gate.set()
    manual.retry(job.id)

    assert manual.cancel(job.id) if outcome == "cancelled" else manual.run_due()

    [record] = manual.history()
    assert (record.outcome, record.errors) == (outcome, [error])
    assert (record.func_args, record.scheduled_at) == ({"message": message}, START)


def test_errors_are_bounded_in_any_script(manual):
    job = manual.schedule(failing("\N{GRINNING FACE}" * 20_000, retry=Retry(11, delay=0)))
    manual.run_due()
    # In bytes as stored: how many characters fit depends on the paths in the traceback.
    sizes = [len(json.dumps(error.traceback)) for error in manual.get(job.id).errors]
    assert len(sizes) == 10
    assert 10_000 < min(sizes) <= max(sizes) <= 20_000


@default_only
def test_a_record_says_when_its_job_was_scheduled(scheduler):
    before = datetime.now(timezone.utc)
    job = run(scheduler, SchedulerJob.call(jobs.echo, (1, 2)).options(run_after=0.2, keep=HOUR))

    [record] = scheduler.history(id=job.id)

    assert record.func_args == {"value": [1, 2]}
    assert before - timedelta(seconds=0.1) <= record.scheduled_at < job.run_at


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (call(jobs.fail, message=LARGE), RuntimeError),
        (call(jobs.give_up), GiveUp),
        (call(f"{jobs.__name__}.renamed", text=LARGE), JobUnloadable),
    ],
    ids=["raise", "give up", "unloadable"],
)
def test_a_listener_hears_once_of_a_job_that_is_kept_as_failed(make, job, cause):
    alerts = Alerts()
    scheduler = started(make(listeners=[alerts]))

    stored = failure_of(scheduler, scheduler.schedule(job))
    scheduler.stop(graceful=True)

    [(told, exception)] = alerts.seen
    assert type(exception) is cause
    assert (told.id, told.state, told.func_args) == (stored.id, "failed", job.func_args)
    assert told.errors == stored.errors
    assert [error.exception_class.rpartition(".")[2] for error in told.errors] == [cause.__name__]


@default_only
def test_a_listener_hears_of_a_timeout_but_not_of_its_retry(make):
    alerts = Alerts()
    scheduler = started(make(listeners=[alerts]))

    scheduler.schedule(controlled(jobs.hold_until_told, timeout=0.05, retry=Retry(2, delay=0)))

    [(told, exception)] = wait_until(lambda: alerts.seen, jobs.PATIENCE)
    assert type(exception) is TimeoutError
    assert [error.exception_class for error in told.errors] == ["TimeoutError"] * 2
