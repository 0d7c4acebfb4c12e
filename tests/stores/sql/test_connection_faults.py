"""The way to the database fails, or the database turns a write down."""

import contextlib
import time
from operator import methodcaller

import pytest
import sqlalchemy as sa

from mistral_sched import StoreUnavailable
from tests.support.engines import LEASE, NO_RESCUE
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgresql", "mysql")

# On MySQL a change to existing jobs is a transaction, and only its commit makes it last.
MYSQL_COMMIT = b"\x03COMMIT"

OTHER_CONNECTIONS = {
    "postgresql": (
        (
            "SELECT pid FROM pg_stat_activity WHERE datname = current_database() "
            "AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
        ),
        "SELECT pg_terminate_backend({}, 30000)",
    ),
    "mysql": (
        (
            "SELECT id FROM information_schema.processlist "
            "WHERE db = DATABASE() AND id <> CONNECTION_ID()"
        ),
        "KILL {}",
    ),
}

# Completions skip locked rows, so a true cycle cannot be arranged. A trigger gives the server's
# own error to the first three, and counts them where no rollback reaches.
DEADLOCKS = {
    "postgresql": (
        "CREATE SEQUENCE tries",
        """CREATE FUNCTION deadlock() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('tries') <= 3 THEN RAISE deadlock_detected; END IF;
            RETURN OLD;
        END $$""",
        (
            "CREATE TRIGGER deadlock BEFORE DELETE ON scheduled_jobs "
            "FOR EACH ROW EXECUTE FUNCTION deadlock()"
        ),
    ),
    "mysql": (
        "CREATE TABLE tries ENGINE = MyISAM AS SELECT 0 AS `last_value`",
        """CREATE TRIGGER deadlock BEFORE DELETE ON scheduled_jobs FOR EACH ROW BEGIN
            UPDATE tries SET `last_value` = `last_value` + 1;
            IF (SELECT `last_value` FROM tries) <= 3 THEN
                SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213;
            END IF;
        END""",
    ),
}


@pytest.fixture
def lose_reply(proxy, store_name):
    """Lose the reply to the next change, which on PostgreSQL is known by some of its text."""
    return lambda text: proxy.drop_next_reply(
        MYSQL_COMMIT if store_name == "mysql" else text.encode()
    )


@pytest.mark.parametrize("fault", ["refuse", "stall"])
def test_calls_give_up_during_an_outage_and_work_resumes_after_it(cluster, journal, proxy, fault):
    a = cluster.start(proxy.url, store_timeout=LEASE)
    cluster.hold(a, "ends meanwhile")
    a.schedule(cluster.job("due meanwhile", run_after=0.5))

    getattr(proxy, fault)()
    ends_at = time.monotonic() + (3 * LEASE if fault == "stall" else 1)
    journal.open_gate("ends meanwhile")
    while time.monotonic() < ends_at:  # the connections that were open, and then new ones
        with pytest.raises(StoreUnavailable):
            a.call(methodcaller("has_scheduled_jobs"))
        time.sleep(0.1)
    proxy.resume()
    cluster.drain()
    a.schedule(cluster.job("afterwards"))
    cluster.drain()

    assert journal.counts("start") == {"ends meanwhile": 1, "due meanwhile": 1, "afterwards": 1}


def test_connections_cut_again_and_again_neither_lose_nor_double_a_job(cluster, journal, proxy):
    a = cluster.start(proxy.url, **NO_RESCUE)
    stored = a.schedule_many(cluster.job(f"job-{n}", run_after=n / 50) for n in range(50))

    for _ in range(25):
        proxy.cut()
        time.sleep(0.04)
    cluster.drain()

    assert journal.counts("start") == {job.key: 1 for job in stored}


def test_idle_connections_closed_by_the_server_are_replaced_unnoticed(
    cluster, journal, sql, store_name
):
    a = cluster.start(**NO_RESCUE)
    a.schedule(cluster.job("before"))
    cluster.drain()

    find, close = OTHER_CONNECTIONS[store_name]
    idle = set(sql.exec_driver_sql(find).scalars())
    for connection_id in idle:
        with contextlib.suppress(sa.exc.DBAPIError):  # it may have left by now
            sql.exec_driver_sql(close.format(connection_id))
    wait_until(lambda: idle.isdisjoint(sql.exec_driver_sql(find).scalars()))
    a.schedule(cluster.job("after", run_after=0.05))
    cluster.drain()

    assert idle
    assert journal.counts("start") == {"before": 1, "after": 1}


def test_deadlocked_completion_is_retried_and_its_job_is_not(cluster, journal, sql, store_name):
    for statement in DEADLOCKS[store_name]:
        sql.exec_driver_sql(statement)

    cluster.start().schedule(cluster.job("victim"))
    cluster.drain()

    assert sql.exec_driver_sql("SELECT tries.last_value FROM tries").scalar() == 4
    assert journal.counts("start") == {"victim": 1}


def test_lost_reply_to_an_insert_still_runs_the_job_once(cluster, journal, proxy):
    a = cluster.start(proxy.url, **NO_RESCUE)

    for name, delay in {"inserted captured": 0, "inserted waiting": 0.1}.items():
        proxy.drop_next_reply(b"INSERT INTO scheduled_jobs")
        with pytest.raises(StoreUnavailable):
            a.schedule(cluster.job(name, run_after=delay))
    cluster.drain()

    assert journal.runs("inserted captured") == journal.runs("inserted waiting") == [(a.pid, 1)]


def test_lost_reply_to_an_adoption_capture_or_completion_runs_the_job_once(
    cluster, journal, proxy, lose_reply
):
    cluster.client.schedule(cluster.job("adopted"))
    adoption = lose_reply("SET crashes")
    a = cluster.start(proxy.url, **NO_RESCUE)
    cluster.drain()
    assert adoption.is_set()

    capture = lose_reply("SET token")
    stored = cluster.hold(a, "captured", run_after=0.1)
    assert capture.is_set()

    completion = lose_reply(stored.id)
    journal.open_gate("captured")
    wait_until(completion.is_set)
    a.terminate()

    assert a.wait() == 0
    assert "not recorded" not in a.log()
    assert cluster.client.list_jobs() == []
    assert journal.runs("adopted") == journal.runs("captured") == [(a.pid, 1)]
