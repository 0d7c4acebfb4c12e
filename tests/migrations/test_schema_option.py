"""The option `schema`."""

import contextlib

import pytest
import sqlalchemy as sa

from mistral_sched import ConfigError, SchedulerJob, SchemaError, create_scheduler
from mistral_sched.config.settings import load_settings
from mistral_sched.legacy.mistral import TABLES, HandBack, JobImporter
from mistral_sched.stores.sql import migrate, schema
from mistral_sched.testing.conformance.harness import finish, note
from tests.migrations.common import Pooler, apply, command, engine_of, execute, layout, tables
from tests.support.servers import connect, started

NAME = "Our-jobs"  # it needs quoting
pytestmark = pytest.mark.stores("postgresql")


@pytest.fixture
def run(capsys, empty_url, tmp_path):
    path = tmp_path / "a.conf"
    path.write_text(f"[scheduler]\nschema = {NAME}\n")
    return lambda *words: command(capsys, *words, "--config-file", path, "--connection", empty_url)


def count(url, table):
    return execute(url, f"SELECT count(*) FROM {table}")[0][0]


@pytest.mark.parametrize("scheduler_type", ["default", "legacy"])
def test_jobs_stay_in_the_schema_behind_a_pooler_and_in_sessions(empty_url, scheduler_type):
    with started(Pooler(empty_url)) as pooler:
        migrate.upgrade(pooler.url, legacy_table="my_calls", schema=NAME)
        options = {"schema": NAME, "scheduler_type": scheduler_type, "legacy_table": "my_calls"}
        with create_scheduler(pooler.url, fixed_delay=0.1, **options) as scheduler:
            jobs = scheduler.schedule_many([note(), note()])
            with engine_of(pooler.url).begin() as session:
                jobs.append(scheduler.schedule(note(), session=session))
                later = scheduler.schedule(SchedulerJob(60, None, "a.b", key="k"), session=session)
                assert scheduler.reschedule(later.id, 90, session=session)
                assert scheduler.cancel(later.id, session=session)
            if scheduler_type == "default":
                jobs.append(scheduler.schedule(note(key="k").options(serial=True)))
            for job in jobs:
                finish(scheduler, job)

    assert tables(empty_url) == set()


def test_every_command_heeds_it(empty_url, run, tmp_path):
    assert f"no scheduler tables in the schema {NAME}" in run("jobs", "list")[2]
    script = run("db", "upgrade", "--sql")[1]
    apply(empty_url, script)
    printed = layout(empty_url, NAME)
    for words in (
        "db downgrade",
        "db upgrade",
        "db current",
        "submit time.time --key k --serial",
        "recurring add often time.time --every 60",
        "recurring list",
        "jobs list --search time",
        "jobs purge",
        "legacy list",
        "legacy release",
        "nodes",
        "status",
        "check",
        f"db copy --to sqlite:///{tmp_path}/copy.db",
        f"db copy --to {empty_url} --to-schema other",
    ):
        status, _, error = run(*words.split())
        assert status == 0, (words, error)

    assert tables(empty_url) == set()
    assert layout(empty_url, NAME) == layout(empty_url, "other") == printed
    assert count(empty_url, "other.scheduled_jobs") == 2


def test_tables_on_the_search_path_are_not_mistaken_for_it(url):
    with pytest.raises(SchemaError, match=f"in the schema {NAME}"):
        create_scheduler(url, schema=NAME).start()
    migrate.upgrade(url, schema=NAME)
    client = create_scheduler(url, schema=NAME)
    client.schedule(note())
    client.stop()

    assert (count(url, f'"{NAME}".scheduled_jobs'), count(url, "scheduled_jobs")) == (1, 0)


def test_mistrals_tables_stay_where_they_are(empty_url):
    # The user's own name, so that the schema comes first on the search path once it exists.
    name = sa.make_url(empty_url).username
    with connect(empty_url) as connection:
        for table in TABLES.values():
            table.create(connection)
    migrate.upgrade(empty_url, legacy_table="delayed_calls_v2", schema=name)
    options = {"schema": name, "legacy_table": "delayed_calls_v2"}

    legacy = create_scheduler(empty_url, scheduler_type="legacy", **options)
    legacy.schedule(note())
    with engine_of(empty_url).begin() as session:
        assert legacy.cancel(legacy.schedule(note(), session=session).id, session=session)
    assert len(legacy.list_jobs()) == count(empty_url, "public.delayed_calls_v2") == 1
    legacy.stop()

    client = create_scheduler(empty_url, **options)
    client.schedule(SchedulerJob(60, None, "a.b"))
    client.stop()
    settings = load_settings(**options)
    with contextlib.closing(HandBack(empty_url, settings)) as hand_back:
        assert hand_back.move_to("default") == count(empty_url, "public.scheduled_jobs_v2") == 1
    importer = JobImporter(empty_url, settings)
    importer.run_once()
    importer.finish()
    assert count(empty_url, "public.scheduled_jobs_v2") == 0
    assert count(empty_url, f"{name}.scheduled_jobs") == 1
    assert tables(empty_url, "public") == set(schema.MISTRAL_TABLES)


@pytest.mark.stores("sqlite", "mysql", "etcd")
def test_other_stores_refuse_it(url, run):
    with pytest.raises(ConfigError, match="schema works only on PostgreSQL"):
        create_scheduler(url, schema=NAME)
    for words in ("db upgrade", "db upgrade --sql", "db downgrade", "db current", "status"):
        assert "schema works only on PostgreSQL" in run(*words.split())[2]
