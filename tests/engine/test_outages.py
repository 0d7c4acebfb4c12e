"""Connections drop and databases restart, and no live engine is taken for dead."""

import time

import pytest
import sqlalchemy as sa

from mistral_sched.config.settings import load_settings
from mistral_sched.stores import store_class
from tests.support import jobs
from tests.support.clusters import NO_HEARTBEATS, column, members, on_servers, outlast_the_grace
from tests.support.engines import LEASE, Cluster
from tests.support.servers import connect
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, on_servers]

LOCK_HOLDERS = """
    SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ExclusiveLock'
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


@pytest.fixture
def own_cluster(own_server, tmp_path):
    with own_server.database() as url:
        store_class(url).migrations(url, load_settings()).upgrade()
        with Cluster(url, tmp_path) as cluster:
            yield cluster
            print(cluster.report())


def test_engine_whose_connections_drop_keeps_its_jobs_and_is_watched_again(
    cluster, journal, url, proxy
):
    cluster.options |= NO_HEARTBEATS
    a = cluster.start(proxy.url)
    cluster.hold(a, "running")
    b = cluster.start()
    before = members(url)

    for _ in range(3):
        proxy.cut()
        time.sleep(0.2)
    outlast_the_grace()
    assert members(url) == before
    assert journal.runs("running") == [(a.pid, 1)]

    a.kill()
    assert journal.wait_for("start", "running", count=2).pid == b.pid


@pytest.mark.stores("postgresql")
def test_engine_that_cannot_reconnect_for_its_lock_stays_by_heartbeating(
    cluster, url, sql, shared_server_url
):
    cluster.options |= NO_HEARTBEATS
    cluster.start()
    [holder] = column(url, LOCK_HOLDERS)
    cluster.start()
    before = members(url)
    wait_until(lambda: column(url, "SELECT 1 FROM pg_locks WHERE NOT granted"))

    with connect(shared_server_url("postgresql")) as admin:
        admin.exec_driver_sql(f"ALTER DATABASE {sa.make_url(url).database} ALLOW_CONNECTIONS false")
        admin.exec_driver_sql(f"SELECT pg_terminate_backend({holder})")
    outlast_the_grace()

    assert len(sql.exec_driver_sql(LOCK_HOLDERS).all()) == 1
    assert set(sql.exec_driver_sql("SELECT id FROM scheduler_nodes").scalars()) == set(before)


def test_database_away_for_longer_than_every_timeout_costs_no_engine_its_jobs(
    own_cluster, own_server
):
    cluster, journal = own_cluster, own_cluster.journal
    cluster.options |= {"store_timeout": LEASE}
    engines = {name: cluster.start() for name in "abc"}
    for name, engine in engines.items():
        cluster.hold(engine, name)
    engines["a"].schedule(cluster.job("due meanwhile", run_after=1))
    before = members(cluster.url)

    own_server.kill()
    time.sleep(1.5 * LEASE)
    own_server.start()
    time.sleep(1.5 * LEASE)  # for a wrong verdict of either kind
    journal.open_gate(jobs.EVERY_GATE)
    cluster.drain()

    assert members(cluster.url) == before
    assert journal.counts("start") == {"a": 1, "b": 1, "c": 1, "due meanwhile": 1}


def test_database_that_restarts_during_a_recovery_only_delays_it(own_cluster, own_server):
    cluster, journal = own_cluster, own_cluster.journal
    a = cluster.start()
    lost = a.schedule_many(cluster.job(f"job-{n}", gate="all") for n in range(10))
    journal.wait_for("start", count=len(lost))
    b, _ = cluster.start(), cluster.start()
    cluster.hold(b, "of b")
    _, *survivors = members(cluster.url)

    a.kill()
    own_server.restart()
    journal.wait_for("start", count=2 * len(lost) + 1)
    journal.open_gate(jobs.EVERY_GATE)
    cluster.drain()

    wait_until(lambda: members(cluster.url) == survivors)
    assert journal.counts("start") == {job.key: 2 for job in lost} | {"of b": 1}
