"""What an engine asks of its database server."""

import contextlib
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from mistral_sched.config.settings import load_settings
from mistral_sched.stores import open_store
from mistral_sched.stores.sql import pool
from mistral_sched.stores.sql.database import Database
from tests.support.clusters import NO_HEARTBEATS, on_servers
from tests.support.engines import NEVER, PATIENCE
from tests.support.waiting import wait_until

pytestmark = on_servers

SESSIONS = 3
POOLED = 10
# For each connection but this one, whether it is idle inside a transaction.
CONNECTIONS = {
    "postgresql": """
        SELECT state LIKE 'idle in%%' FROM pg_stat_activity WHERE datname = current_database()
            AND backend_type = 'client backend' AND pid <> pg_backend_pid()""",
    "mysql": """
        SELECT command = 'Sleep' AND trx_id IS NOT NULL FROM information_schema.processlist
            LEFT JOIN information_schema.innodb_trx ON trx_mysql_thread_id = id
        WHERE db = DATABASE() AND id <> CONNECTION_ID()""",
}


def connections(sql, store_name):
    if store_name == "mysql":
        # innodb_trx is a copy, made anew only once nobody has read it for 0.1 s.
        time.sleep(0.15)
    return sql.exec_driver_sql(CONNECTIONS[store_name]).scalars().all()


def crowd(scheduler, job):
    def call(_):
        scheduler.schedule(job)
        scheduler.has_scheduled_jobs()

    with ThreadPoolExecutor(30) as threads:
        list(threads.map(call, range(150)))


def recycle_soon(_scheduler):
    pool.MAX_IDLE = 0.5


def test_transaction_is_seen_to_begin_and_to_end(host, sql, store_name):
    assert not any(connections(sql, store_name))
    with host.begin() as transaction:
        transaction.exec_driver_sql("INSERT INTO effects VALUES (1)")
        wait_until(lambda: any(connections(sql, store_name)))
    wait_until(lambda: not any(connections(sql, store_name)))


def test_connections_are_few_never_idle_in_a_transaction_and_recycled(
    cluster, journal, sql, store_name
):
    # With a shorter store_timeout the server would end a forgotten transaction, and so hide it.
    cluster.options |= NO_HEARTBEATS | {"store_timeout": NEVER}
    peer = cluster.start()
    sessions = 2 * SESSIONS
    a = cluster.start(in_memory_workers=50)
    peer.call(recycle_soon)
    cluster.hold(a, "running")

    a.call(crowd, cluster.job("quick", run_after=0.01))
    journal.wait_for("end", count=150)
    wait_until(lambda: sessions < len(connections(sql, store_name)) <= sessions + POOLED)
    wait_until(lambda: not any(connections(sql, store_name)))

    a.call(recycle_soon)
    wait_until(lambda: len(connections(sql, store_name)) == sessions)


def test_lock_is_held_on_a_connection_that_probes_its_server(url):
    """After a failover, nothing else would tell its holder in time that the lock is gone."""
    store = open_store(url, load_settings())
    session = store.session_locks()
    try:
        assert session.take("engine")
        connection = session._conn.socket
        assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 1
    finally:
        session.close()
        store.close()


def test_a_session_connects_again_after_an_error_that_is_not_the_drivers(url, monkeypatch):
    def broken(*_):
        raise RuntimeError("a hook of the host's has failed")

    store = open_store(url, load_settings())
    with contextlib.closing(store), contextlib.closing(store.session_locks()) as session:
        with monkeypatch.context() as patch:
            patch.setattr(store._db.dialect.engine, "connect", broken)
            with pytest.raises(RuntimeError, match="hook"):
                session.take("engine")

        assert session.take("engine")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("server_answers", [True, False])
def test_a_fork_waits_a_while_for_a_driver_that_is_connecting(url, monkeypatch, server_answers):
    monkeypatch.setattr(pool, "FORK_WAITS", PATIENCE if server_answers else 0.01)
    drivers_lock, forked = threading.Lock(), threading.Event()

    def connect(*_):
        with drivers_lock:
            wait_until(lambda: forked.is_set() or (server_answers and db._pools[0]._paused))

    with contextlib.closing(db := Database(url, PATIENCE)), ThreadPoolExecutor(1) as thread:
        sa.event.listen(db.dialect.engine, "do_connect", connect)
        rows = thread.submit(db.for_caller, lambda conn: conn.rows("SELECT 1"))
        wait_until(drivers_lock.locked)
        if (child := os.fork()) == 0:
            os._exit(drivers_lock.locked())
        forked.set()

        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (0 if server_answers else 1)
        assert rows.result() == [(1,)]
