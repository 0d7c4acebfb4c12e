"""An upgrade makes way for others, and can be cut short."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from mistral_sched import SchemaError, StoreUnavailable, create_scheduler
from mistral_sched.stores.sql import migrate
from mistral_sched.stores.sql.migration import retries
from mistral_sched.stores.sql.schema import REVISION, VERSION_TABLE
from tests.migrations.common import INDEX, Pooler, assert_runs_a_job, engine_of, execute, layout
from tests.support.servers import started
from tests.support.waiting import wait_until

INSERT = "INSERT INTO scheduled_jobs (id, run_at, func_name) VALUES ('{}', 4e9, 'time.time')"
VALID = f"SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass('{INDEX}')"
RELEASED_LOCK = 0x6D5F7363686564


@pytest.mark.stores("postgresql")
@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pooled"])
def test_writers_and_other_upgraders_go_on_while_the_index_is_built(old_url, pooled):
    database = sa.make_url(old_url).database
    execute(old_url, f"ALTER DATABASE {database} SET extra_float_digits = 0")
    # This step comes first, and would wait for the slow writer too.
    execute(old_url, 'ALTER TABLE scheduled_jobs ALTER queue TYPE VARCHAR(64) COLLATE "C"')
    with (
        started(Pooler(old_url)) as pooler,
        ThreadPoolExecutor() as threads,
        engine_of(old_url).connect() as slow,
    ):
        url = pooler.url if pooled else old_url
        slow.exec_driver_sql(INSERT.format("slow"))
        upgrades = [threads.submit(migrate.upgrade, url) for _ in range(3)]
        wait_until(lambda: execute(old_url, VALID) == [(False,)])

        execute(old_url, INSERT.format("quick"), f"SELECT pg_advisory_xact_lock({RELEASED_LOCK})")
        slow.commit()

        assert [upgrade.result() for upgrade in upgrades] == [REVISION] * 3
    assert execute(old_url, VALID) == [(True,)]


@pytest.mark.stores("postgresql")
def test_the_indexes_of_new_tables_wait_for_no_snapshot(url):
    whole = layout(url)
    execute(url, "DROP TABLE scheduler_notes, scheduler_history")
    execute(url, f"UPDATE {VERSION_TABLE} SET version_num = '0001'")
    engine = engine_of(url, isolation_level="REPEATABLE READ")
    with ThreadPoolExecutor() as threads, engine.connect() as reader:
        reader.exec_driver_sql("SELECT 1").all()  # an engine's wait on a peer holds a snapshot too
        upgrade = threads.submit(migrate.upgrade, url)
        wait_until(upgrade.done, message="the upgrade to end")

    assert (upgrade.result(), layout(url)) == (REVISION, whole)


@pytest.mark.stores("postgresql")
def test_an_invalid_index_is_built_again(old_url):
    execute(old_url, INSERT.format("a"), INSERT.format("b"))
    with pytest.raises(sa.exc.IntegrityError):
        execute(old_url, f"CREATE UNIQUE INDEX CONCURRENTLY {INDEX} ON scheduled_jobs (status)")

    migrate.upgrade(old_url)

    assert execute(old_url, VALID) == [(True,)]


@pytest.mark.stores("postgresql", "mysql")
def test_a_lock_is_not_waited_for_but_tried_again(old_url, caplog):
    caplog.set_level("INFO")
    with ThreadPoolExecutor() as threads, engine_of(old_url).connect() as reader:
        reader.exec_driver_sql(f"SELECT * FROM {VERSION_TABLE}").all()
        upgrade = threads.submit(migrate.upgrade, old_url)
        wait_until(lambda: "trying again" in caplog.text)
        reader.rollback()

        assert upgrade.result() == REVISION


@pytest.mark.stores("postgresql", "mysql")
def test_a_lock_that_never_comes_free_is_reported(old_url, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE", 0)
    with engine_of(old_url).connect() as reader:
        reader.exec_driver_sql(f"SELECT * FROM {VERSION_TABLE}").all()
        with pytest.raises(StoreUnavailable, match=r"another transaction.*run this again"):
            migrate.upgrade(old_url)
    assert migrate.current(old_url) == "0001"


def test_an_upgrade_that_was_cut_short_before_its_stamp_can_be_run_again(url):
    whole = layout(url)
    execute(url, f"UPDATE {VERSION_TABLE} SET version_num = '0001'")

    assert migrate.upgrade(url) == REVISION
    assert layout(url) == whole


def test_an_engine_starts_on_a_later_schema_only_if_that_admits_it(url):
    stamp = f"UPDATE {VERSION_TABLE} SET version_num = '9999', compatible_from = '{{}}'"
    execute(url, "ALTER TABLE scheduled_jobs ADD COLUMN later INTEGER", stamp.format(REVISION))
    assert_runs_a_job(create_scheduler(url))
    assert migrate.upgrade(url) == migrate.current(url) == "9999"

    execute(url, stamp.format("9998"))
    with pytest.raises(SchemaError, match=r"has schema 9999.*upgrade the mistral-sched package"):
        create_scheduler(url).start()
