"""`db downgrade` and `db upgrade --sql`, and the additions that both are derived from."""

import pytest
import sqlalchemy as sa

from mistral_sched import Limit, Retry, SchedulerJob, SchemaError, create_scheduler
from mistral_sched.stores.sql import migrate
from mistral_sched.stores.sql.migration import revisions
from mistral_sched.stores.sql.migration.additions import NewColumn, NewIndex, NewTable
from mistral_sched.stores.sql.schema import REVISION, VERSION_TABLE
from tests.migrations.common import assert_runs_a_job, command, execute, layout, tables

INSERT = "INSERT INTO scheduled_jobs (id, run_at, func_name, {}) VALUES ('{}', 4e9, 'a.b', {})"


@pytest.fixture
def db(capsys, empty_url):
    return lambda *words: command(capsys, "db", *words, "--connection", empty_url)


@pytest.fixture
def more_additions(monkeypatch):
    """One of each kind, as a later migration may have."""
    load = revisions.load_scripts

    def load_with_more():
        scripts = load()
        scripts[-1].ADDITIONS += [
            NewColumn("scheduled_jobs", sa.Column("extra", sa.Text)),
            NewIndex("scheduled_jobs", "some_jobs", "run_at", where="status = 9"),
            NewTable("extras", sa.Column("key", sa.String(9), primary_key=True)),
            NewIndex("extras", "extras_key", "key"),
        ]
        return scripts

    monkeypatch.setattr(revisions, "load_scripts", load_with_more)


def apply(url, script):
    execute(url, *script.partition("\n")[2].split(";\n")[:-1])


def test_a_downgrade_restores_the_old_layout_and_keeps_the_jobs(old_url, db, more_additions):
    before = layout(old_url)
    migrate.upgrade(old_url)
    client = create_scheduler(old_url)
    client.schedule(SchedulerJob(60, func_name="a.b", key="k", serial=True, retry=Retry(2)))
    client.add_recurring("often", SchedulerJob(func_name="a.b", priority=1), every=60)
    client.stop()

    for _ in range(2):
        assert db("downgrade") == (0, "0001\n", "")
        assert layout(old_url) == before
    assert migrate.current(old_url) == "0001"
    assert execute(old_url, "SELECT count(*) FROM scheduled_jobs") == [(2,)]


def test_a_downgrade_that_was_cut_short_can_be_run_again(old_url):
    before = layout(old_url)
    migrate.upgrade(old_url)
    execute(old_url, f"UPDATE {VERSION_TABLE} SET version_num = '0001'")

    migrate.downgrade(old_url)

    assert layout(old_url) == before


def test_a_downgrade_names_what_would_be_lost(more_additions, url, db):
    schedule = """'{"recurrence": ["nightly", null, 9, "UTC", true, "more"]}'"""
    execute(
        url,
        INSERT.format("controls", "a", """'{"novel": 1}'"""),
        INSERT.format("status", "b", 99),
        INSERT.format("extra", "c", "'x'"),
        INSERT.format("controls", "corrupt", "'{'"),
        INSERT.format("controls", "recurring-1", schedule),
        "INSERT INTO extras VALUES ('x')",
    )
    before = layout(url)

    status, _, error = db("downgrade")

    assert status == 1
    assert (
        "cannot hold x in extras, job a (control novel), job b (status 99), "
        "job c (column extra), schedule nightly (control recurrence); let them finish"
    ) in error
    assert (layout(url), migrate.current(url)) == (before, REVISION)


def test_a_downgrade_waits_until_pauses_and_limits_are_gone(url, db):
    client, limit = create_scheduler(url), Limit("acme", concurrent=1)
    limited = client.schedule(SchedulerJob(60, func_name="a.b", limit=limit))
    client.add_recurring("limited", SchedulerJob(func_name="a.b", limit=limit), every=60)
    client.add_recurring("plain", SchedulerJob(func_name="a.b"), every=60)
    client.pause_queue("mail")

    status, _, error = db("downgrade")
    assert (status, migrate.current(url)) == (1, REVISION)
    for name in ("queue/mail", f"job {limited.id} (control limit)", "schedule limited (control"):
        assert name in error

    client.cancel(limited.id)
    client.remove_recurring("limited")
    client.resume_queue("mail")
    client.pause_recurring("plain")
    assert "pause/schedule/" in db("downgrade")[2]

    client.resume_recurring("plain")
    client.stop()
    execute(url, "INSERT INTO scheduler_notes VALUES ('limit/idle', 'v', 0, '{}')")
    assert db("downgrade") == (0, "0001\n", "")


@pytest.mark.stores("sqlite")
def test_many_losses_are_counted(url):
    execute(url, *(INSERT.format("status", n, 99) for n in range(25)))
    with pytest.raises(SchemaError, match="and 5 more"):
        migrate.downgrade(url)


@pytest.mark.stores("sqlite")
def test_bad_requests_are_refused(url, db):
    assert "no revision 'base'; use one of 0001" in db("downgrade", "--to", "base")[2]
    assert "no revision '7'" in db("upgrade", "--sql", "--from", "7")[2]
    assert "only for --sql" in db("upgrade", "--from", "0001")[2]
    execute(url, f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
    assert "from the version that made it" in db("downgrade")[2]


@pytest.mark.stores("etcd")
def test_etcd_refuses_both_by_name(db):
    assert "no `db downgrade`" in db("downgrade")[2]
    assert "without --sql" in db("upgrade", "--sql")[2]


def test_the_printed_sql_does_what_an_upgrade_does(empty_url, db, more_additions):
    status, script, _ = db("upgrade", "--sql")
    assert (status, tables(empty_url)) == (0, set())
    apply(empty_url, script)
    assert_runs_a_job(create_scheduler(empty_url))
    from_nothing = layout(empty_url)

    migrate.downgrade(empty_url)
    script = db("upgrade", "--sql")[1]
    assert script == db("upgrade", "--sql", "--from", "0001")[1]
    assert migrate.current(empty_url) == "0001"
    apply(empty_url, script)
    assert (layout(empty_url), migrate.current(empty_url)) == (from_nothing, REVISION)
    assert ";" not in db("upgrade", "--sql")[1]

    migrate.downgrade(empty_url)
    migrate.upgrade(empty_url)
    assert layout(empty_url) == from_nothing
