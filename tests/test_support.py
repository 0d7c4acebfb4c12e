"""The fault tests prove something only if the faults really happen."""

import itertools
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sqlalchemy.exc import DBAPIError

from tests.support import servers
from tests.support.balancer import Balancer
from tests.support.galera import GaleraCluster, with_fresh_reads
from tests.support.proxy import Proxy
from tests.support.servers import connect, started
from tests.support.standby import MultiHostProxy, ReplicatedPostgreSQL
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgresql", "mysql")


@pytest.fixture
def proxy(empty_url):
    with Proxy(empty_url) as proxy:
        yield proxy


def run(url, statement):
    with connect(url) as connection:
        result = connection.exec_driver_sql(statement)
        return result.scalar() if result.returns_rows else None


def test_cut_drops_open_connections_and_serves_new_ones(proxy):
    with connect(proxy.url) as connection:
        proxy.cut()
        with pytest.raises(DBAPIError):
            connection.exec_driver_sql("SELECT 1")
    assert run(proxy.url, "SELECT 1") == 1


def test_refuse_lasts_until_resume(proxy):
    proxy.refuse()
    with pytest.raises(DBAPIError):
        run(proxy.url, "SELECT 1")
    proxy.resume()
    assert run(proxy.url, "SELECT 1") == 1


def test_stall_holds_open_and_new_connections_until_resume(proxy):
    with connect(proxy.url) as connection, ThreadPoolExecutor() as pool:
        proxy.stall()
        old = pool.submit(lambda: connection.exec_driver_sql("SELECT 1").scalar())
        new = pool.submit(run, proxy.url, "SELECT 2")
        assert_stuck(old, new)
        proxy.resume()
        assert (old.result(), new.result()) == (1, 2)


def test_a_request_whose_reply_is_dropped_takes_effect(proxy):
    dropped = proxy.drop_next_reply(containing=b"INSERT")
    run(proxy.url, "CREATE TABLE t (n INT)")
    assert not dropped.is_set()
    with pytest.raises(DBAPIError):
        run(proxy.url, "INSERT INTO t VALUES (1)")
    assert dropped.is_set()
    run(proxy.url, "INSERT INTO t VALUES (2)")
    assert run(proxy.url, "SELECT SUM(n) FROM t") == 3


def test_a_server_keeps_its_data_and_drops_a_database_in_use(own_server):
    with own_server.database() as url:
        run(url, "CREATE TABLE t (n INT)")
        run(url, "INSERT INTO t VALUES (7)")
        own_server.kill()
        with pytest.raises(DBAPIError):
            connect(url)
        own_server.start()
        own_server.restart()
        holder = connect(url)
        holder.exec_driver_sql("BEGIN")
        assert holder.exec_driver_sql("SELECT n FROM t").scalar() == 7
    holder.invalidate()
    with pytest.raises(DBAPIError):
        connect(url)


def assert_stuck(*futures):
    with pytest.raises(AssertionError, match="gave up"):
        wait_until(lambda: any(future.done() for future in futures), timeout=0.3)


def test_a_frozen_server_answers_no_connection_until_it_thaws(own_server):
    with connect(own_server.url) as connection, ThreadPoolExecutor() as pool:
        own_server.freeze()
        old = pool.submit(lambda: connection.exec_driver_sql("SELECT 1").scalar())
        new = pool.submit(run, own_server.url, "SELECT 2")
        try:
            assert_stuck(old, new)
        finally:
            own_server.thaw()
        assert (old.result(), new.result()) == (1, 2)


@pytest.mark.slow
def test_a_commit_waits_for_the_standby_and_survives_each_failover():
    with (
        started(ReplicatedPostgreSQL()) as servers,
        servers.database() as url,
        MultiHostProxy(url) as proxy,
        ThreadPoolExecutor() as pool,
    ):
        run(proxy.url, "CREATE TABLE t (n INT)")
        for count in (1, 2):
            servers.standby.freeze()
            insert = pool.submit(run, servers.primary.url_of(url), "INSERT INTO t VALUES (1)")
            try:
                assert_stuck(insert)
            finally:
                servers.standby.thaw()
            insert.result()
            servers.primary.kill()
            servers.promote()
            assert run(proxy.url, "SELECT count(*) FROM t") == count
            servers.rebuild_standby()


@pytest.mark.slow
def test_connections_to_galera_are_spread_or_else_follow_one_node():
    def ports(url):
        return {run(url, "SELECT @@port") for _ in range(6)}

    with (
        started(GaleraCluster()) as galera,
        galera.database() as url,
        Balancer(galera.nodes, spread=False) as balancer,
    ):
        first, *others = galera.nodes
        one_node = balancer.proxy(url).url
        assert ports(url) == {node.port for node in galera.nodes}
        assert ports(one_node) == {first.port}

        with connect(one_node) as connection:
            first.freeze()
            with pytest.raises(DBAPIError):
                connection.exec_driver_sql("SELECT 1")
        first.kill()
        run(one_node, "CREATE TABLE t (n INT PRIMARY KEY) SELECT 7 AS n")
        galera.start()
        wait_until(lambda: len(balancer.healthy) == 3)
        # Either may have them: the one that brings the first up to date is out of use meanwhile.
        assert ports(one_node) in [{node.port} for node in others]
        assert run(with_fresh_reads(first.url_of(url)), "SELECT n FROM t") == 7


def test_even_a_frozen_server_does_not_outlive_a_killed_owner(own_server):
    script = (
        f"from tests.support.servers import {type(own_server).__name__} as Server\n"
        "server = Server()\n"
        "server.start()\n"
        "server.freeze()\n"
        "print(server.port, server.directory, flush=True)\n"
        "input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1], **pipes
    ) as owner:
        port, directory = owner.stdout.readline().strip().split(maxsplit=1)
        assert Path(directory).exists()
        owner.kill()
    wait_until(lambda: not Path(directory).exists(), message="the server's data to be removed")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(port)))


def test_a_port_is_given_out_once_though_nothing_listens_on_it(monkeypatch):
    ask = "from tests.support.servers import _free_port; print(_free_port(), flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", ask], cwd=Path(__file__).parents[1], **pipes) as p:
        taken = [int(p.stdout.readline()), servers._free_port()]
        draws = itertools.chain([port - 15_000 for port in taken], range(15_000))
        monkeypatch.setattr(servers.secrets, "randbelow", lambda _: next(draws))
        port = servers._free_port()
        p.communicate("\n")

    assert port not in taken
