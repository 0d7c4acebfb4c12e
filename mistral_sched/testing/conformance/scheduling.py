"""Jobs run once, when due, with what they were given."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, timedelta, timezone

import pytest

from mistral_sched import InvalidJob, SchedulerJob, current_job
from mistral_sched.testing.waiting import wait_until

from . import jobs
from .harness import HOUR, begin, call, finish, ids, note, run, started

AWKWARD_VALUES = {
    "text": ["", " padded ", "é日本😀", "\0", "\ud800", "'\"\\ %s :name ? {a,b}\r\n", "null"],
    "numbers": [0, -1, 2**63, -(10**40), 1.0, -0.0, 0.1 + 0.2, 1e308, 5e-324],
    "others": [True, False, None, [], {}],
    "order": {"z": 1, "a": {"": [[]], "A": 2, "a": 3}},
}


def test_a_job_runs_once_and_is_then_gone(scheduler, journal):
    before = datetime.now(timezone.utc)
    job = run(scheduler, SchedulerJob(0, None, jobs.path(jobs.note), {"value": 7}, None, "label"))

    assert (job.key, job.func_name, job.func_args) == ("label", jobs.path(jobs.note), {"value": 7})
    assert job.run_at > before - timedelta(minutes=1)
    assert scheduler.get(job.id) is None
    scheduler.stop(graceful=True)
    assert journal.values == [7]


def test_a_job_is_never_early(scheduler, journal):
    delays = [0.003, 0.015, 0.05, 0.12, 0.25]
    zone = timezone(timedelta(hours=-9, minutes=-30))
    stored, asked_at, run_at = [], {}, {}
    for delay in delays:
        asked_at[delay] = time.monotonic()
        stored.append(scheduler.schedule(call(jobs.note_time, after=delay, label=delay)))
        moment = datetime.now(zone) + timedelta(seconds=delay)
        run_at[-delay] = moment.timestamp()
        stored.append(scheduler.schedule(call(jobs.note_time, run_at=moment, label=-delay)))
    finish(scheduler, *stored)

    assert sorted(label for label, _, _ in journal.values) == sorted([*asked_at, *run_at])
    for label, monotonic, wall in journal.values:
        assert monotonic >= asked_at[label] + label if label > 0 else wall >= run_at[label]


def test_a_time_in_the_past_means_now_and_a_later_job_holds_nothing_up(scheduler, journal):
    later = scheduler.schedule(note("later", after=timedelta(hours=1)))
    run(scheduler, note("negative", after=-HOUR))
    run(scheduler, note("past", run_at=datetime(2001, 1, 1, tzinfo=timezone.utc)))

    assert journal.values == ["negative", "past"]
    assert ids(scheduler.list_jobs()) == [later.id]


def test_run_at_is_kept_to_the_microsecond(client):
    moment = datetime(2099, 12, 31, 23, 59, 59, 123456, timezone(timedelta(hours=5, minutes=45)))
    job = client.schedule(note(run_at=moment))

    assert job.run_at == client.get(job.id).run_at == moment


def test_one_worker_takes_jobs_in_due_order(make, journal):
    scheduler = make(in_memory_workers=1)
    base = datetime.now(timezone.utc) - timedelta(minutes=1)
    stored = scheduler.schedule_many(
        note(n, run_at=base + timedelta(milliseconds=n)) for n in (3, 0, 4, 1, 2)
    )
    finish(started(scheduler), *stored)

    assert journal.values == [0, 1, 2, 3, 4]


def test_schedule_many_runs_more_jobs_than_fit_a_batch_or_memory(make, journal):
    scheduler = started(make(batch_size=7, max_in_memory_jobs=10))
    stored = scheduler.schedule_many(note(n, after=n % 2 / 20) for n in range(40))
    finish(scheduler, *stored)

    assert [job.func_args["value"] for job in stored] == list(range(40))
    assert sorted(journal.values) == list(range(40))


def test_schedule_many_stores_all_or_nothing(client):
    with pytest.raises(InvalidJob):
        client.schedule_many([note(1), note(2, key="k" * 1000), note(3)])
    assert client.schedule_many([]) == []
    assert client.list_jobs() == []

    stored = client.schedule_many([note(1), note(2)])
    assert sorted(ids(client.list_jobs())) == sorted(ids(stored))


def test_jobs_from_many_threads_run_once_among_several_engines(make, journal):
    engines = [started(make()), started(make())]
    callers = [*engines, make()]
    with ThreadPoolExecutor(6) as threads:
        stored = list(threads.map(lambda n: callers[n % 3].schedule(note(n)), range(45)))
    finish(engines[0], *stored)
    for engine in engines:
        engine.stop(graceful=True)

    assert sorted(journal.values) == list(range(45))


def test_arguments_are_the_same_from_memory_and_from_the_store(make, journal):
    scheduler = make()
    kept = scheduler.schedule(note(AWKWARD_VALUES))
    assert repr(scheduler.get(kept.id).func_args) == repr({"value": AWKWARD_VALUES})
    finish(started(scheduler), kept)
    run(scheduler, note(AWKWARD_VALUES))

    # Unlike ==, repr tells 1 from 1.0 and True, and sees the order of keys.
    assert repr(journal.values) == repr([AWKWARD_VALUES] * 2)


def test_large_arguments_arrive_whole(make, journal):
    values = ["\\'é" * 40_000, "x" * 300_000]
    scheduler = make()
    stored = scheduler.schedule_many(map(note, values))
    finish(started(scheduler), *stored)

    assert sorted(journal.values) == values


def test_a_factory_and_a_serializer_are_stored_with_the_job(client, make, journal):
    day = date(2030, 2, 28)
    job = client.schedule(
        SchedulerJob(0, jobs.greeter, "greet", {"name": day}, {"name": jobs.DATE_SERIALIZER})
    )
    kept = client.get(job.id)
    assert (kept.target_factory_func_name, kept.func_name) == (jobs.path(jobs.greeter), "greet")
    assert kept.func_args == {"name": "2030-02-28"}
    assert journal.values == []

    finish(started(make()), job)
    assert journal.values == ["made a greeter", ("greeted", day)]


def test_the_context_travels_with_its_job_and_is_never_shown(make, journal):
    context = jobs.RequestContext()
    client = make(context=context)
    with context.restore({"token": "s3cret"}):
        job = client.schedule(call(jobs.note_request))
    assert "s3cret" not in repr([job, client.get(job.id), client.get(job.id).func_args])

    engine = started(make(context=context, in_memory_workers=1))
    finish(engine, job)
    run(engine, call(jobs.note_request))
    assert journal.values == [{"token": "s3cret"}, None]


def test_a_job_knows_itself_and_can_schedule_another(scheduler, journal):
    def body():
        job = current_job()
        jobs.note((job.id, job.attempt, job.should_stop, job.scheduler))
        job.scheduler.schedule(note("child"))

    journal.action = body
    parent = run(scheduler, call(jobs.act))
    wait_until(lambda: "child" in journal.values)

    assert journal.values == [(parent.id, 1, False, scheduler), "child"]


def test_a_long_job_has_its_capture_renewed(make, journal):
    scheduler = started(make(captured_job_timeout=0.6))
    job = begin(scheduler)
    first = scheduler.get(job.id).captured_at
    wait_until(lambda: scheduler.get(job.id).captured_at > first, message="a renewal")
    journal.gate.set()
    finish(scheduler, job)

    assert journal.values == [job.id]
