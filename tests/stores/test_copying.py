"""`mistral-sched db copy`."""

import contextlib
from datetime import datetime, timezone

import pytest

from mistral_sched import (
    Limit,
    Retry,
    SchedulerJob,
    StoreUnavailable,
    create_scheduler,
    current_job,
)
from mistral_sched.cli import main
from mistral_sched.legacy.mistral import TABLES
from mistral_sched.stores.queries import Filter
from mistral_sched.stores.sql.store import SqlStore
from mistral_sched.testing import ManualScheduler
from tests.support.manual import ManualClock, ManualEngine
from tests.support.servers import connect

ran = []


def note(value):
    ran.append((value, current_job().attempt))


def fail():
    raise RuntimeError("no good")


def job(value, run_after=1, **controls):
    return SchedulerJob(run_after, None, note, {"value": value}, **controls)


class Context:
    def save(self):
        return {"token": "s3cret"}

    def restore(self, saved):
        assert saved == self.save()
        return contextlib.nullcontext()


@pytest.fixture
def source(tmp_path):
    ran.clear()
    return f"sqlite:///{tmp_path}/source.db"


@pytest.fixture
def copy(capsys):
    def copy(source, target):
        status = main(["db", "copy", "--connection", source, "--to", target])
        out, err = capsys.readouterr()
        return status, " ".join(f"{out} {err}".split())

    return copy


@pytest.mark.any_store
def test_everything_survives_a_journey_there_and_back(source, empty_url, tmp_path, copy):
    back = f"sqlite:///{tmp_path}/back.db"
    with ManualScheduler(source, context=Context()) as before:
        before.schedule_many(
            [SchedulerJob(0, None, fail, retry=r) for r in (None, Retry(delay=99))]
        )
        before.run_due()
        before.schedule_many(job(n, 1 + n, key="é/k", serial=True, priority=n) for n in range(3))
        before.schedule(job("x" * 5000, 5, queue="mail"))
        before.add_recurring("report", job("tick", 0), every=60)
        jobs, schedules, now = before.list_jobs(), before.list_recurring(), before.now

    status, said = copy(source, empty_url)
    assert (status, "jobs: 6 schedules: 1 added: 7" in said, "7 so far" in said) == (0, True, True)
    assert copy(empty_url, back)[0] == 0

    for url in (empty_url, back):
        with ManualScheduler(url, now=now) as after:
            for original in jobs:
                original.owner = None
            assert (after.list_jobs(), after.list_recurring()) == (jobs, schedules)
    with ManualScheduler(empty_url, now=now, context=Context()) as after:
        after.advance(10)
        after.run_due()
    assert sorted(ran, key=str) == sorted([(v, 1) for v in (0, 1, 2, "x" * 5000)], key=str)


@pytest.mark.any_store
def test_pauses_and_limited_jobs_hold_in_the_copy(source, empty_url, copy):
    limit = Limit("é/acme", rate=1, per=60)
    with ManualScheduler(source) as before:
        before.schedule_many(job(n, n, limit=limit) for n in (1, 2))
        before.schedule(job("mail", queue="mail"))
        before.pause_queue("mail")
        before.add_recurring("report", job("tick", 0), every=5)
        before.pause_recurring("report")
        now = before.now

    for _ in range(2):
        assert copy(source, empty_url)[0] == 0

    with ManualScheduler(empty_url, now=now) as after:
        after.schedule(job("more mail", 2, queue="mail"))
        after.advance(10)
        after.run_due()
        assert (ran, after.list_recurring()[0].paused) == ([(1, 1)], True)
        after.resume_queue("mail")
        after.advance(61)
        after.run_due()
    assert sorted(str(value) for value, _ in ran) == ["1", "2", "mail", "more mail"]


@pytest.mark.any_store
def test_a_used_allowance_stays_used_in_the_copy(source, empty_url, copy):
    limit = Limit("acme", rate=1, per=60)
    with ManualScheduler(source) as before:
        before.schedule_many(job(n, 0, limit=limit) for n in (1, 2))
        assert before.run_due() == 1
        now = before.now

    assert copy(source, empty_url)[0] == 0

    with ManualScheduler(empty_url, now=now) as after:
        for seconds, runs in ((59, 0), (2, 1)):
            after.advance(seconds)
            assert after.run_due() == runs


def test_a_legacy_job_in_processing_is_refused(source, tmp_path, copy):
    create_scheduler(source, scheduler_type="legacy").schedule(job("hung", 0))
    with connect(source) as sql:
        sql.exec_driver_sql("UPDATE delayed_calls SET processing = 1")
    assert "legacy jobs in `processing`" in copy(source, f"sqlite:///{tmp_path}/target.db")[1]


@pytest.mark.any_store
def test_records_and_last_runs_come_along(source, empty_url, tmp_path, copy):
    back = f"sqlite:///{tmp_path}/back.db"
    with ManualScheduler(source, allowed_modules="json") as before:
        echo = SchedulerJob(0, None, "json.loads", {"s": '["é"]'}, key="é/k", keep=3600)
        before.schedule_many([echo] * 120)
        before.add_recurring("report", echo, every=60)
        before.advance(60)
        before.run_due()
        kept, now = (before.history(limit=200), before.list_recurring()), before.now

    for there, to in ((source, empty_url), (source, empty_url), (empty_url, back)):
        assert "finished jobs: 121" in copy(there, to)[1]
        with ManualScheduler(to, now=now) as after:
            assert (after.history(limit=200), after.list_recurring()) == kept


def test_a_job_that_has_ended_in_the_target_is_not_copied_again(source, tmp_path, copy):
    target = f"sqlite:///{tmp_path}/target.db"
    stored = create_scheduler(source).schedule(job("once", keep=3600))
    assert copy(source, target)[0] == 0
    assert create_scheduler(target).cancel(stored.id)
    assert f"job {stored.id} has ended in the target" in copy(source, target)[1]


@pytest.mark.any_store
def test_a_job_that_ran_in_the_target_and_left_no_record_does_not_come_back(source, url, copy):
    stored = create_scheduler(source).schedule(job("once", 0))
    assert copy(source, url)[0] == 0
    with create_scheduler(url) as engine:
        engine.wait(stored.id, 30)
    status, said = copy(source, url)
    assert (status, "has been in use" in said) == (1, True)
    assert create_scheduler(url).list_jobs() == []


def test_a_copy_that_was_cut_short_is_finished_by_another(source, tmp_path, copy, monkeypatch):
    target, insert = f"sqlite:///{tmp_path}/target.db", SqlStore.insert
    create_scheduler(source).schedule_many(map(job, range(250)))

    def once(store, jobs):
        if store.exists(Filter()):
            raise StoreUnavailable("the connection was lost")
        return insert(store, jobs)

    with monkeypatch.context() as patch:
        patch.setattr(SqlStore, "insert", once)
        assert copy(source, target)[0] == 1
    assert "jobs: 250 schedules: 0 added: 150 there already: 100" in copy(source, target)[1]
    assert "added: 0 there already: 250" in copy(source, target)[1]
    assert len(create_scheduler(target).list_jobs(limit=1000)) == 250


@pytest.mark.stores("etcd")
def test_legacy_jobs_and_those_of_a_crashed_engine_come_along(source, url, copy):
    crashed = ManualEngine(source, ManualClock(1_000_000_000.0))
    crashed.scheduler.schedule(job("interrupted", 0))
    create_scheduler(source, scheduler_type="legacy").schedule(job("legacy", 0))

    assert copy(source, url)[0] == 0

    with ManualScheduler(url) as after:
        after.advance(5)
        after.run_due()
    assert ran == [("interrupted", 2), ("legacy", 1)]


def test_jobs_leave_mistrals_database_for_one_without_its_tables(source, empty_url, tmp_path):
    with connect(source) as connection:
        TABLES["legacy"].create(connection)
    client = create_scheduler(source, scheduler_type="legacy", legacy_table="delayed_calls_v2")
    stored = client.schedule(job("legacy", 3600))
    client.stop()
    config = tmp_path / "mistral.conf"
    config.write_text("[scheduler]\nlegacy_table = delayed_calls_v2\n")

    flags = ["--connection", source, "--config-file", str(config)]
    assert main(["db", "copy", *flags, "--to", empty_url]) == 0

    assert [each.id for each in create_scheduler(empty_url).list_jobs()] == [stored.id]


@pytest.mark.stores("etcd")
def test_what_would_lose_or_repeat_a_job_is_refused(source, url, copy):
    client = create_scheduler(source)
    stored = client.schedule(job("plain", 3600))
    assert "give another" in copy(source, source)[1]
    for side, running in (("source", source), ("target", url)):
        with create_scheduler(running):
            assert f"the {side} has a live engine" in copy(source, url)[1]

    assert copy(source, url)[0] == 0
    client.reschedule(stored.id, 60)
    status, said = copy(source, url)
    assert (status, f"different in the target, among them {stored.id}" in said) == (1, True)

    large = client.schedule(job("x" * 2_000_000))
    assert f"cannot hold job {large.id}" in copy(source, url)[1]


@pytest.mark.stores("etcd")
def test_a_record_that_is_too_large_loses_only_its_arguments(source, url, copy):
    with ManualScheduler(source, now=datetime.now(timezone.utc)) as scheduler:
        scheduler.schedule_many([job(text, 0, keep=3600) for text in ("x" * 2_000_000, "y")])
        scheduler.run_due()

    assert [copy(source, url)[0] for _ in range(2)] == [0, 0]

    records = sorted(create_scheduler(url).history(), key=lambda record: record.id)
    assert [record.func_args for record in records] == [None, {"value": "y"}]
