"""MySQL's and MariaDB's hints, which travel by named locks and KILL QUERY."""

import contextlib
import os
import queue
import secrets
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pymysql
import pytest
import sqlalchemy as sa

from mistral_sched import StoreUnavailable
from mistral_sched.config.settings import load_settings
from mistral_sched.engine.hints import SEEN_BY_HEARTBEATS, HintReceiver
from mistral_sched.stores import open_store
from mistral_sched.stores.sessions import Hint
from mistral_sched.stores.sql import migrate
from mistral_sched.stores.sql.dialects import mysql_wake_ups as wake_ups
from tests.support.clusters import NO_HEARTBEATS
from tests.support.galera import GaleraCluster
from tests.support.servers import PATIENCE, connect
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("mysql")


@pytest.fixture
def one_server(shared_server):
    if isinstance(shared_server("mysql"), GaleraCluster):
        pytest.skip("Galera has no wake-ups")


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def notifier_on(stack):
    def make(url):
        return stack.enter_context(contextlib.closing(open_store(url, load_settings()))).notifier

    return make


@pytest.fixture
def notifier(one_server, url, notifier_on):
    return notifier_on(url)


@pytest.fixture
def subscribe(stack):
    """A function from a notifier to a session that has a slot, and is between two sleeps."""

    def subscribe(notifier):
        session = stack.enter_context(contextlib.closing(notifier.listen()))
        assert session.receive() == set(Hint)
        return session

    return subscribe


@pytest.fixture
def listen(stack):
    """A function from a notifier to a queue of the hints that a listening thread hears."""

    def listen(notifier):
        heard = queue.SimpleQueue()
        receiver = HintReceiver(notifier.listen, heard.put)
        receiver.start()
        stack.callback(receiver.join)
        stack.callback(receiver.stop)
        at_first = set(Hint) - SEEN_BY_HEARTBEATS
        assert {heard.get(timeout=PATIENCE) for _ in at_first} == at_first
        return heard

    return listen


@pytest.fixture
def patient(monkeypatch):
    """Senders outwait a loaded machine."""
    monkeypatch.setattr(wake_ups, "_PAUSES", (0.01,) * 100 * PATIENCE)


def wait_for_sender(notifier):
    """`close` would give up after a second, which a loaded machine can take."""
    wait_until(lambda: notifier._thread is None)


def send(notifier, hint):
    notifier.send(hint)
    wait_for_sender(notifier)


def until(heard, last):
    """What a listener hears before a hint."""
    return set(iter(lambda: heard.get(timeout=PATIENCE), last))


def kills(sql):
    return int(sql.exec_driver_sql("SHOW GLOBAL STATUS LIKE 'Com_kill'").one()[1])


def locks_of(url):
    return wake_ups.Locks(sa.make_url(url).database)


def holder(sql, lock):
    return sql.exec_driver_sql(f"SELECT IS_USED_LOCK({lock})").scalar()


@contextlib.contextmanager
def undisturbed(connection):
    """The connection is in a statement throughout, which must not be killed."""
    own_id = connection.exec_driver_sql("SELECT CONNECTION_ID()").scalar()
    statement = f"SELECT GET_LOCK('gate', {PATIENCE}) AND RELEASE_LOCK('gate')"
    running = f"SELECT state FROM information_schema.processlist WHERE id = {own_id}"
    with ThreadPoolExecutor() as threads:
        with connect(connection.engine.url) as gate:
            gate.exec_driver_sql("DO GET_LOCK('gate', 0)")
            waiting = threads.submit(lambda: connection.exec_driver_sql(statement).scalar())
            wait_until(lambda: gate.exec_driver_sql(running).scalar() == "User lock")
            yield
        assert waiting.result() == 1


@pytest.mark.smoke
def test_a_clients_job_starts_with_no_heartbeat(one_server, cluster, journal):
    cluster.options |= NO_HEARTBEATS
    engine, client = cluster.start(), cluster.scheduler()

    for name in ("first", "second", "third"):  # starting and subscribing may each find one
        client.schedule(cluster.job(name))
        assert journal.wait_for("end", name).pid == engine.pid


def test_every_listener_hears_each_kind_and_no_other(notifier, listen, patient):
    listeners, previous = [listen(notifier) for _ in range(3)], None
    for hint in Hint:
        send(notifier, hint)
        for heard in listeners:
            assert until(heard, hint) <= {previous}
            assert until(heard, hint) <= {previous}  # as it gives up the receipt
        previous = hint


def test_senders_that_overlap_lose_nothing(url, notifier, notifier_on, listen, patient):
    def keep_sending(hint):
        sender, heard = notifier_on(url), listen(notifier)
        everybody.wait(PATIENCE)
        for _ in range(30):
            while not heard.empty():
                heard.get()
            send(sender, hint)
            until(heard, hint)

    hints = [Hint.JOBS, Hint.JOBS, Hint.ENDED, Hint.CANCEL]
    everybody = threading.Barrier(len(hints))
    with ThreadPoolExecutor(len(hints)) as threads:
        list(threads.map(keep_sending, hints))


def test_a_hint_between_two_sleeps_is_heard(notifier, subscribe, sql, patient, monkeypatch):
    monkeypatch.setattr(wake_ups, "LOCK_WAIT", 2 * PATIENCE)
    session, before = subscribe(notifier), kills(sql)
    notifier.send(Hint.CANCEL)
    wait_until(lambda: kills(sql) > before)

    assert wait_until(session.receive) == {Hint.CANCEL}


def test_a_held_receipt_stands_for_a_later_hint(notifier, subscribe, sql, patient):
    session = subscribe(notifier)
    notifier.send(Hint.JOBS)
    assert wait_until(session.receive) == {Hint.JOBS}
    wait_for_sender(notifier)
    before = kills(sql)
    send(notifier, Hint.JOBS)

    assert (kills(sql), session.receive()) == (before, {Hint.JOBS})
    notifier.send(Hint.ENDED)
    assert wait_until(session.receive) == {Hint.ENDED}


def test_only_one_listener_sleeps_and_another_follows_it(url, notifier, subscribe, listen, sql):
    def states():
        ours = "SELECT state FROM information_schema.processlist WHERE db = DATABASE()"
        return sorted(sql.exec_driver_sql(f"{ours} AND state LIKE 'User %%'").scalars())

    first = subscribe(notifier)
    assert first.receive() == set()
    assert holder(sql, locks_of(url).sleeper())
    for _ in range(3):
        listen(notifier)
    wait_until(lambda: states() == ["User lock"] * 3)
    first.close()
    wait_until(lambda: states() == ["User lock", "User lock", "User sleep"])


def test_with_no_listener_a_hint_costs_one_statement(notifier):
    def statements():
        return int(notifier._on_own(lambda c: c.rows("SHOW STATUS LIKE 'Questions'"))[0][1])

    send(notifier, Hint.JOBS)
    before = statements()
    send(notifier, Hint.JOBS)

    assert statements() - before == 2  # with the count itself


def test_a_senders_connection_goes_back_to_the_pool_as_it_was(url, notifier, subscribe, sql):
    def timeout():
        return notifier._on_own(lambda c: c.rows("SELECT CONNECTION_ID(), @@wait_timeout"))

    subscribe(notifier)  # it never answers
    before = timeout()
    send(notifier, Hint.JOBS)

    assert (timeout(), holder(sql, locks_of(url).flag(Hint.JOBS))) == (before, None)


def test_the_server_frees_a_frozen_listeners_slot_and_a_frozen_senders_flag(
    url, notifier, subscribe, sql, monkeypatch
):
    locks, frozen, thawed = locks_of(url), threading.Event(), threading.Event()
    monkeypatch.setattr(wake_ups, "FROZEN_AFTER", 2)
    monkeypatch.setattr(wake_ups, "_wake", lambda *_: frozen.set() or thawed.wait(PATIENCE))
    session = subscribe(notifier)
    notifier.send(Hint.JOBS)
    assert frozen.wait(PATIENCE)

    wait_until(lambda: not holder(sql, locks.slot(0)) and not holder(sql, locks.flag(Hint.JOBS)))
    thawed.set()
    with pytest.raises(StoreUnavailable):
        session.receive()


def test_a_listener_that_finds_no_slot_says_so(notifier, subscribe, monkeypatch):
    monkeypatch.setattr(wake_ups, "SLOTS", 1)
    subscribe(notifier)
    with contextlib.closing(notifier.listen()) as session:
        assert not session.usable()
        with pytest.raises(StoreUnavailable, match="wake-ups"):
            session.receive()


def test_another_database_of_the_server_is_left_alone(
    notifier, notifier_on, listen, shared_server, sql
):
    listen(notifier)
    with shared_server("mysql").database() as other:
        migrate.upgrade(other)
        before = kills(sql)
        send(notifier_on(other), Hint.JOBS)
        assert kills(sql) == before


def test_a_slot_that_was_just_left_kills_nobody(url, notifier, sql):
    with undisturbed(sql):
        assert not notifier._on_own(lambda conn: wake_ups._wake(conn, locks_of(url).slot(0)))
        assert notifier._on_own(lambda conn: conn.rows("SELECT SLEEP(0.01)")) == [(0,)]


def test_a_stranger_that_has_a_listeners_id_after_a_restart_is_left_alone(
    one_server, own_server, notifier_on, subscribe, listen, patient
):
    with own_server.database() as url, contextlib.ExitStack() as strangers:
        migrate.upgrade(url)
        notifier = notifier_on(url)
        for _ in range(10):  # so that the id is past those that a starting server uses
            connect(url).close()
        session = subscribe(notifier)
        notifier.send(Hint.JOBS)
        assert wait_until(session.receive) == {Hint.JOBS}
        wait_for_sender(notifier)
        old_id = session._conn.raw.thread_id()
        own_server.restart()
        for _ in range(old_id):
            stranger = strangers.enter_context(connect(url))
            if stranger.connection.dbapi_connection.thread_id() == old_id:
                break
        else:
            pytest.fail("no connection got the id")

        heard = listen(notifier)
        with undisturbed(stranger):
            send(notifier, Hint.ENDED)
            assert until(heard, Hint.ENDED) == set()


def test_a_user_with_no_privilege_wakes_its_own_listeners_and_passes_over_others(
    url, notifier, notifier_on, listen, sql, stack, patient
):
    user, target = f"user_{secrets.token_hex(4)}", sa.make_url(url)
    for host in ("localhost", "127.0.0.1"):
        sql.exec_driver_sql(f"CREATE USER {user}@'{host}'")
        stack.callback(sql.exec_driver_sql, f"DROP USER {user}@'{host}'")
        sql.exec_driver_sql(f"GRANT SELECT ON {target.database}.* TO {user}@'{host}'")
    theirs = notifier_on(target.set(username=user, password="").render_as_string(False))
    listen(notifier)
    heard = listen(theirs)

    send(theirs, Hint.JOBS)
    assert until(heard, Hint.JOBS) == set()
    stack.close()


def assert_no_wake_ups(notifier, sender, sql):
    before, receiver = kills(sql), HintReceiver(notifier.listen, pytest.fail)
    assert (receiver.run_once(), receiver.works, notifier.listen) == (None, False, None)
    send(sender, Hint.JOBS)
    sender.send(Hint.JOBS)
    assert (sender.listen, sender._thread, kills(sql)) == (None, None, before)


def test_behind_a_proxy_nothing_listens_or_kills(
    url, notifier, notifier_on, subscribe, sql, monkeypatch
):
    subscribe(notifier)
    monkeypatch.setattr(pymysql.Connection, "thread_id", lambda _: 0)

    assert_no_wake_ups(notifier_on(url), notifier_on(url), sql)


def test_on_galera_nothing_listens_or_kills(galera, notifier_on, store_name):
    with galera.database() as url:
        url = galera.nodes[0].url_of(url)
        migrate.upgrade(url)
        with connect(url) as sql:
            assert_no_wake_ups(notifier_on(url), notifier_on(url), sql)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_send_has_a_thread_of_its_own(notifier, subscribe, patient):
    session = subscribe(notifier)
    notifier.send(Hint.JOBS)  # which lasts until the session answers
    if (child := os.fork()) == 0:
        try:
            send(notifier, Hint.ENDED)
        finally:
            os._exit(0)

    heard = set()
    wait_until(lambda: heard.update(session.receive()) or heard == {Hint.JOBS, Hint.ENDED})
    os.waitpid(child, 0)


def test_a_scripts_last_hint_goes_out(url, notifier, listen):
    heard = listen(notifier)
    script = (
        "from mistral_sched import create_scheduler\n"
        "from mistral_sched.stores.sessions import Hint\n"
        f"store = create_scheduler({url!r}).store\n"
        "store.check()\n"
        "store.notifier.send(Hint.ENDED)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

    assert until(heard, Hint.ENDED) == set()
