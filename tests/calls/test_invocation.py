"""How a job is called. No store has a part in this, so one is enough."""

import asyncio
import sys
import threading
from datetime import date

import pytest

from mistral_sched import SchedulerError, SchedulerJob, current_job
from mistral_sched.testing.conformance import jobs
from mistral_sched.testing.conformance.harness import (
    begin,
    call,
    failure_of,
    finish,
    note,
    run,
    run_to_failure,
    started,
)
from tests.support.behaviour import *  # noqa: F403
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.behaviour, pytest.mark.stores("sqlite")]


async def note_id_later():
    await asyncio.sleep(0)
    jobs.note(current_job().id)


def generate():
    yield


def accept(value=None):
    jobs.note("accepted")


def test_later_changes_by_the_caller_do_not_reach_the_job(client, journal):
    value = {"items": [1]}
    job = note(value)
    stored = client.schedule(job)
    value["items"].append(2)
    job.func_args["extra"] = True
    stored.func_args["value"].clear()
    finish(started(client), stored)

    assert journal.values == [{"items": [1]}]


def test_jobs_share_no_arguments_with_the_caller_or_each_other(scheduler, journal):
    job = note([1])
    finish(scheduler, *scheduler.schedule_many([job, job]))
    first, second = journal.values
    first.append(2)

    assert second == job.func_args["value"] == [1]


def test_serializing_leaves_the_callers_job_as_it_was(scheduler, journal):
    day = date(2030, 1, 1)
    job = SchedulerJob(0, None, jobs.note, {"value": day}, {"value": jobs.DATE_SERIALIZER})
    run(scheduler, job)

    assert journal.values == [job.func_args["value"]] == [day]


def test_a_coroutine_is_run_to_its_end(scheduler, journal):
    job = run(scheduler, call(note_id_later))

    assert journal.values == [job.id]


def test_a_call_that_goes_wrong_fails_its_job_and_spares_the_worker(make, journal):
    scheduler = started(make(in_memory_workers=1))
    journal.action = sys.exit
    for job, cause in [
        (call(jobs.act), "SystemExit"),
        (call(generate), "generator"),
        (call(jobs.note, surplus=1), "surplus"),
        (call(f"{jobs.__name__}.absent"), "absent"),
        (call(f"{jobs.__name__}.PATIENCE"), "not callable"),
        (SchedulerJob(0, jobs.greeter, "absent"), "has no method absent"),
        (SchedulerJob(0, jobs.fail, "greet"), "out of luck"),
    ]:
        assert cause in run_to_failure(scheduler, job).error
    run(scheduler, note("alive"))

    assert journal.values[-1] == "alive"


def test_allowed_modules_covers_factories_serializers_and_imports(client, make, journal):
    day = date(2030, 1, 1)
    refused = client.schedule_many(
        [
            call(jobs.note),
            call(f"{__name__}.jobs.note"),
            SchedulerJob(0, jobs.greeter, "greet", {"name": "Ada"}),
            SchedulerJob(0, None, accept, {"value": day}, {"value": jobs.DATE_SERIALIZER}),
        ]
    )
    engine = started(make(allowed_modules=[__name__]))
    for job in refused:
        assert "allowed_modules" in failure_of(engine, job).error
    run(engine, call(accept))

    assert journal.values == ["accepted"]


def test_current_job_is_refused_outside_a_job(scheduler):
    begin(scheduler)
    with pytest.raises(SchedulerError, match="only inside a job"):
        current_job()


def test_leaving_the_block_drains(make, journal):
    with make() as scheduler:
        job = begin(scheduler, jobs.hold_until_told)
        threading.Timer(0.05, journal.gate.set).start()

    assert journal.values == [job.id, "finished"]
    assert scheduler.get(job.id) is None


def test_a_graceful_stop_that_times_out_tells_its_jobs(scheduler, journal):
    job = begin(scheduler, jobs.hold_until_told)
    scheduler.stop(graceful=True, timeout=0.02)
    wait_until(lambda: len(journal.values) == 2)

    assert journal.values == [job.id, "told to stop"]


def test_a_job_may_stop_its_own_scheduler(scheduler, journal):
    journal.action = lambda: jobs.note(current_job().scheduler.stop(graceful=True))
    run(scheduler, call(jobs.act))
    after = scheduler.schedule(note("after"))

    wait_until(lambda: scheduler.get(after.id).state == "waiting")  # a last poll may be under way
    assert journal.values == [None]


def test_a_stop_leaves_no_threads_behind(make):
    before = set(threading.enumerate())
    with make() as scheduler:
        run(scheduler, note())
        assert set(threading.enumerate()) - before

    wait_until(lambda: set(threading.enumerate()) <= before, message=threading.enumerate)
