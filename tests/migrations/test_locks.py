"""A migration makes way for other transactions, and for other migrations."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from mistral_sched import SchemaError, StoreUnavailable, create_scheduler
from mistral_sched.migrations import locks
from mistral_sched.stores.migrations import REVISION
from mistral_sched.stores.sql import migrate
from mistral_sched.stores.sql.schema import VERSION_TABLE
from tests.migrations.common import (
    Pooler,
    command,
    contents,
    current,
    downgrade,
    empty,
    engine_of,
    execute,
    insert,
    layout,
    migrations_of,
    restore,
)
from tests.support.servers import connect, started
from tests.support.waiting import wait_until

INSERT = "INSERT INTO scheduled_jobs (id, run_at, func_name) VALUES ('{}', 4e9, 'time.time')"


def register(url, role, name, age=0):
    node = {"id": name, "name": name, "role": role, "queues": "default", "stopping": False}
    insert(url, "scheduler_nodes", node | {"started_at": 0, "heartbeat_at": time.time() - age})


def upgrade_together(urls):
    barrier = threading.Barrier(len(urls))

    def upgrade(url):
        barrier.wait()
        return migrate.upgrade(url, store_timeout=60)

    with ThreadPoolExecutor(len(urls)) as threads:
        assert list(threads.map(upgrade, urls)) == [REVISION] * len(urls)


@pytest.mark.parametrize("since", ["0001", "0002"])
def test_an_upgrade_is_refused_while_a_node_is_live(empty_url, since, capsys, tmp_path):
    url, config = empty_url, tmp_path / "a.conf"
    config.write_text("[scheduler]\nengine_timeout = 600\n")
    restore(url, since)
    register(url, "engine", "alpha", age=100)
    register(url, "worker", "beta")
    register(url, "engine", "dead", age=700)
    before = layout(url), contents(url)

    status, _, error = command(
        capsys, "db", "upgrade", "--connection", url, "--config-file", config
    )

    assert status == 1
    assert "while these are live: engine alpha, worker beta; stop them" in error
    assert (layout(url), contents(url)) == before
    execute(url, "DELETE FROM scheduler_nodes WHERE name = 'beta'")
    assert migrate.upgrade(url) == REVISION


@pytest.mark.stores("sqlite")
def test_sqlite_does_not_upgrade_itself_while_a_node_is_live(old_url):
    register(old_url, "engine", "alpha")
    with pytest.raises(SchemaError, match="live: engine alpha"):
        create_scheduler(old_url, engine_timeout=600)
    assert current(old_url) == "0001"


def test_the_printed_sql_stops_while_a_node_is_live(old_url):
    register(old_url, "engine", "alpha")
    before = layout(old_url)
    with pytest.raises(sa.exc.IntegrityError, match="while an engine or a worker is live"):
        execute(old_url, *migrations_of(old_url, engine_timeout=600).upgrade_sql("0001"))
    assert layout(old_url) == before


def test_a_live_node_stops_a_downgrade_but_no_upgrade_that_has_nothing_to_do(url):
    register(url, "engine", "alpha")
    assert migrate.upgrade(url, engine_timeout=600) == REVISION
    with pytest.raises(SchemaError, match="live: engine alpha"):
        migrations_of(url, engine_timeout=600).downgrade(None)


def test_a_downgrade_evicts_a_node_that_may_only_be_frozen(url):
    register(url, "engine", "alpha", age=3600)
    downgrade(url)
    assert contents(url)["scheduler_nodes"] == []


def test_upgrades_that_start_together_convert_once(empty_url):
    restore(empty_url, "0002")
    migrate.upgrade(empty_url)
    alone = contents(empty_url)
    empty(empty_url)
    restore(empty_url, "0002")

    upgrade_together([empty_url] * 3)

    assert contents(empty_url) == alone


@pytest.mark.stores("postgresql")
def test_upgrades_work_behind_a_pooler(old_url):
    with started(Pooler(old_url)) as pooler:
        upgrade_together([pooler.url] * 3)
        assert downgrade(pooler.url, "0001") == "0001"


@pytest.mark.slow
@pytest.mark.parametrize("since", [None, "0002"])
def test_upgrades_through_each_node_of_galera_take_turns(galera, since):
    results = []
    for nodes in (galera.nodes[:1], galera.nodes):
        with galera.database() as url:
            first = nodes[0].url_of(url)
            if since:
                restore(first, since)
            galera.catch_up()
            upgrade_together([node.url_of(url) for node in nodes])
            galera.catch_up()
            results.append((layout(first), contents(first)))
    assert results[0] == results[1]


@pytest.mark.slow
def test_on_galera_the_lease_of_a_killed_upgrade_lapses(galera, monkeypatch):
    monkeypatch.setattr(locks, "LEASE", 1)
    with galera.database() as url:
        galera.catch_up()
        url = galera.nodes[0].url_of(url)
        with connect(url) as killed:
            lease = locks._galera_lease(killed)
            lease.__enter__()
            assert migrate.upgrade(url) == REVISION
            with pytest.raises(locks._Busy):
                killed.exec_driver_sql("SELECT 1")
            lease.__exit__(None, None, None)


@pytest.mark.stores("postgresql")
def test_an_index_that_the_last_release_left_invalid_is_built_again(old_url):
    index = "scheduled_jobs_queue"
    execute(old_url, INSERT.format("a"), INSERT.format("b"))
    with pytest.raises(sa.exc.IntegrityError):
        execute(old_url, f"CREATE UNIQUE INDEX CONCURRENTLY {index} ON scheduled_jobs (status)")

    migrate.upgrade(old_url)

    valid = f"SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass('{index}')"
    assert execute(old_url, valid) == [(True,)]


@pytest.mark.stores("postgresql")
def test_an_upgrade_waits_for_no_snapshot(old_url):
    engine = engine_of(old_url, isolation_level="REPEATABLE READ")
    with engine.connect() as reader:
        reader.exec_driver_sql("SELECT 1").all()
        assert migrate.upgrade(old_url) == REVISION


@pytest.mark.stores("postgresql", "mysql")
def test_a_lock_is_not_waited_for_but_tried_again(old_url, caplog):
    caplog.set_level("INFO")
    with ThreadPoolExecutor() as threads, engine_of(old_url).connect() as slow:
        slow.exec_driver_sql(INSERT.format("slow"))
        upgrade = threads.submit(migrate.upgrade, old_url)
        wait_until(lambda: "trying again" in caplog.text)
        execute(old_url, INSERT.format("quick"))
        slow.commit()

        assert upgrade.result() == REVISION
    assert execute(old_url, "SELECT count(*) FROM scheduled_jobs") == [(2,)]


@pytest.mark.stores("postgresql", "mysql")
def test_a_lock_that_never_comes_free_is_reported(old_url, monkeypatch):
    monkeypatch.setattr(locks, "PATIENCE", 0)
    with engine_of(old_url).connect() as reader:
        reader.exec_driver_sql(f"SELECT * FROM {VERSION_TABLE}").all()
        with pytest.raises(StoreUnavailable, match=r"another transaction.*run this again"):
            migrate.upgrade(old_url)
    assert current(old_url) == "0001"
