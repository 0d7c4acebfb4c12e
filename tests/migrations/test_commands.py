"""`db downgrade` and `db upgrade --sql`."""

import json
from datetime import date, timedelta

import pytest

from mistral_sched import Limit, Retry, SchedulerJob, SchemaError, create_scheduler
from mistral_sched.calls.contexts import ERASED
from mistral_sched.stores.migrations import REVISION
from mistral_sched.stores.sql import migrate
from mistral_sched.stores.sql.schema import VERSION_TABLE
from tests.migrations.common import (
    apply,
    assert_runs_a_job,
    command,
    contents,
    current,
    downgrade,
    empty,
    execute,
    layout,
    restore,
    tables,
)
from tests.support.manual import ManualClock, ManualEngine

INSERT = "INSERT INTO scheduled_jobs (id, run_at, func_name, {}) VALUES ('{}', 4e9, 'a.b', {})"


@pytest.fixture
def db(capsys, empty_url):
    return lambda *words: command(capsys, "db", *words, "--connection", empty_url)


def next_day(day: date) -> date:
    return day + timedelta(1)


@pytest.mark.parametrize("to", ["0001", "0002"])
def test_a_downgrade_restores_the_old_layout_and_keeps_the_jobs(empty_url, db, to):
    migrate.upgrade(empty_url, to=to)
    before = layout(empty_url)
    migrate.upgrade(empty_url)
    client = create_scheduler(empty_url)
    client.schedule(SchedulerJob(60, func_name="a.b", key="k", serial=True, retry=Retry(2)))
    client.add_recurring("often", SchedulerJob(func_name="a.b", priority=1), every=60)
    client.run_recurring("often")
    client.stop()

    for _ in range(2):
        assert db("downgrade", *["--to", to] * (to == "0001")) == (0, f"{to}\n", "")
        assert layout(empty_url) == before
    assert current(empty_url) == to
    assert execute(empty_url, "SELECT count(*) FROM scheduled_jobs") == [(3,)]


def test_a_downgrade_names_what_would_be_lost(url, db):
    client, limit = create_scheduler(url), Limit("acme", concurrent=1)
    long = client.schedule(SchedulerJob(60, func_name="a.b", limit=limit, queue="q" * 51))
    client.stop()
    execute(
        url,
        INSERT.format("options", "a", """'{"novel": 1}'"""),
        INSERT.format("state", "b", 99),
        INSERT.format("options", "corrupt", "'{'"),
    )
    before = layout(url), contents(url)

    status, _, error = db("downgrade", "--to", "0001")
    assert status == 1
    assert f"hold job {long.id} (option limit), job a (option novel), job b (state 99); " in error
    error = db("downgrade")[2]
    assert f"hold job {long.id} (a limit, in a queue whose name has over 50 characters)" in error
    assert (layout(url), contents(url)) == before


def test_0002_takes_no_job_that_expires_and_no_record_of_one(url, db):
    engine = ManualEngine(url, clock := ManualClock(0))
    job = SchedulerJob(func_name="a.b", queue="idle", keep=1e9, expire_after=1, priority=-1)
    expired, waiting = engine.scheduler.schedule_many([job, job.options(run_after=60)])
    clock.sleep(2)
    engine.turn()
    engine.stop()

    error = db("downgrade")[2]

    assert (
        f"expired job {expired.id}, job {waiting.id} (a priority below 0, option expire_after)"
        in error
    )


def test_0002_takes_no_typed_value_of_this_version_and_no_erased_context(url, db):
    engine = ManualEngine(url, ManualClock(0))
    scheduler, job = engine.scheduler, SchedulerJob.call(next_day, date(2030, 1, 2))
    done = scheduler.schedule(job.options(keep=600))
    engine.turn()
    waiting = scheduler.schedule(job.options(run_after=60))
    scheduler.add_recurring("often", job, every=60)
    engine.stop()
    execute(url, INSERT.format("context", "erased", f"'{json.dumps(ERASED)}'"))

    assert (
        f"0002 cannot hold the typed call of job {waiting.id}, the typed call of schedule often, "
        f"the typed result of job {done.id}, the erased context of job erased; "
    ) in db("downgrade")[2]


@pytest.mark.parametrize("since", ["0002", "0003"])
def test_0001_takes_no_pause_limit_or_record(empty_url, db, since):
    restore(empty_url, "0002")
    migrate.upgrade(empty_url, to=since)

    status, _, error = db("downgrade", "--to", "0001")

    assert (status, current(empty_url)) == (1, since)
    pauses = ["pause/queue/new", "pause/schedule/"]
    if since == "0003":
        pauses = ["the pause of queue new", "the pause of schedule paused"]
    for loss in (*pauses, "the record of job", "option limit", "option typed", "option keep"):
        assert loss in error


def test_a_downgrade_waits_until_pauses_and_limits_are_gone(url, db):
    client, limit = create_scheduler(url), Limit("acme", concurrent=1)
    limited = client.schedule(SchedulerJob(60, func_name="a.b", limit=limit))
    client.add_recurring("limited", SchedulerJob(func_name="a.b", limit=limit), every=60)
    client.pause_queue("mail")
    error = db("downgrade", "--to", "0001")[2]
    for name in ("queue mail", f"job {limited.id} (option limit)", "schedule limited (option"):
        assert name in error

    client.cancel(limited.id)
    client.remove_recurring("limited")
    client.resume_queue("mail")
    client.stop()
    execute(url, "INSERT INTO scheduler_limits VALUES ('idle', NULL, 1, '[]', '{}', 0)")
    assert db("downgrade", "--to", "0001") == (0, "0001\n", "")


@pytest.mark.stores("sqlite")
def test_many_losses_are_counted(url):
    execute(url, *(INSERT.format("state", n, 99) for n in range(25)))
    with pytest.raises(SchemaError, match="and 5 more"):
        downgrade(url)


@pytest.mark.stores("sqlite")
def test_bad_requests_are_refused(url, db):
    assert "no revision 'base'; use one of 0001" in db("downgrade", "--to", "base")[2]
    assert "no revision '7'" in db("upgrade", "--sql", "--from", "7")[2]
    assert "only for --sql" in db("upgrade", "--from", "0001")[2]
    db("downgrade")
    assert "older than 0003; use `mistral-sched db upgrade`" in db("downgrade", "--to", "0003")[2]
    execute(url, f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
    assert "from the version that made it" in db("downgrade")[2]


def test_the_printed_sql_creates_the_tables(empty_url, db):
    status, script, _ = db("upgrade", "--sql")
    assert (status, tables(empty_url)) == (0, set())
    apply(empty_url, script)
    assert_runs_a_job(create_scheduler(empty_url))
    assert ";" not in db("upgrade", "--sql")[1]
    printed = layout(empty_url)

    empty(empty_url)
    migrate.upgrade(empty_url)
    assert layout(empty_url) == printed


@pytest.mark.parametrize("since", ["0001", "0002"])
def test_the_printed_sql_does_what_an_upgrade_does(empty_url, db, since):
    restore(empty_url, since)
    script = db("upgrade", "--sql")[1]
    assert script == db("upgrade", "--sql", "--from", since)[1]
    assert current(empty_url) == since
    apply(empty_url, script)
    assert current(empty_url) == REVISION
    printed = layout(empty_url), contents(empty_url)

    empty(empty_url)
    restore(empty_url, since)
    migrate.upgrade(empty_url)
    assert (layout(empty_url), contents(empty_url)) == printed
