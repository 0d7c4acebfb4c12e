"""An engine is frozen while it holds a row's lock, or its clock is wrong."""

import os
import signal
import time

import pytest
import sqlalchemy as sa

from chaos.process import skew_clock
from mistral_sched import current_job
from tests.support import jobs
from tests.support.clusters import column, members, on_servers
from tests.support.engines import LEASE, NEVER
from tests.support.servers import host_engine

pytestmark = [pytest.mark.slow, on_servers]


def freeze():
    signal.raise_signal(signal.SIGSTOP)  # unlike kill(), it stops this very thread at once


def freeze_before_commit(url, idle_in_transaction, **reporting):
    job, host = current_job(), host_engine(url, idle_in_transaction)
    with jobs.reported(**reporting) as journal, host.begin() as connection:
        connection.exec_driver_sql(f"INSERT INTO effects VALUES ({job.attempt})")
        job.complete(connection)
        if job.attempt == 1:
            journal.record("locked", reporting["name"])
            freeze()


def freeze_before_own_commit(_scheduler, journal):
    @sa.event.listens_for(sa.Engine, "before_cursor_execute")
    def intercept(_connection, _cursor, statement, *_):
        if statement == "COMMIT":
            journal.record("locked", str(os.getpid()))
            freeze()


@pytest.mark.usefixtures("host")
def test_row_locked_by_a_frozen_job_holds_up_no_other_and_commits_on_the_thaw(
    cluster, journal, url
):
    a, b = cluster.start(), cluster.start()
    cluster.hold(a, "neighbour")
    cluster.hold(a, "locks", func=freeze_before_commit, url=url, idle_in_transaction=int(NEVER))
    journal.open_gate("locks")
    journal.wait_for("locked")

    b.schedule(cluster.job("new"))
    journal.wait_for("end", "new")
    assert journal.wait_for("start", "neighbour", count=2).pid == b.pid
    a.thaw()
    journal.open_gate("neighbour")
    cluster.drain()

    assert journal.runs("locks") == [(a.pid, 1)]
    assert column(url, "SELECT attempt FROM effects") == [1]


@pytest.mark.usefixtures("host")
def test_idle_transaction_timeout_frees_the_row_that_a_frozen_job_has_locked(cluster, journal, url):
    a, b = cluster.start(), cluster.start()
    cluster.hold(a, "locks", func=freeze_before_commit, url=url, idle_in_transaction=3)
    journal.open_gate("locks")

    cluster.drain()
    a.thaw()
    a.terminate()

    assert a.wait() == 0
    assert journal.runs("locks") == [(a.pid, 1), (b.pid, 2)]
    assert column(url, "SELECT attempt FROM effects") == [2]
    assert cluster.client.list_jobs() == []


@pytest.mark.stores("mysql")  # on PostgreSQL a capture is one statement
def test_engine_frozen_inside_its_own_transaction_loses_its_locks(cluster, journal, url):
    if "MariaDB" not in column(url, "SELECT version()")[0]:
        pytest.skip("MySQL has no timeout for idle transactions, and takes a minute longer")
    a, b = cluster.start(store_timeout=LEASE), cluster.start()
    a.call(freeze_before_own_commit, journal)
    a.schedule(cluster.job("being captured", run_after=0.3))
    journal.wait_for("locked")

    b.schedule(cluster.job("new", run_after=0.05))
    cluster.drain()

    assert journal.runs("new") == journal.runs("being captured") == [(b.pid, 1)]


def test_wrong_clocks_make_no_job_early_and_steal_no_live_one(cluster, journal, url):
    a, b = cluster.start(), cluster.start()
    before = members(url)
    cluster.hold(a, "of a")
    cluster.hold(b, "of b")
    timed = [a.schedule(cluster.job("set before", run_after=LEASE))]
    far = [e.schedule(cluster.job("far", run_after=300)) for e in (a, b, cluster.client)]

    b.call(skew_clock, 600)
    a.call(skew_clock, -600)
    began = time.time()
    timed += [e.schedule(cluster.job(f"set by {e.pid}", run_after=1.5 * LEASE)) for e in (a, b)]
    journal.wait_for("end", count=len(timed))

    errors = {a.pid: -600, b.pid: 600}
    started = {event.name: event.time - errors[event.pid] for event in journal.events("start")}
    assert all(started[job.key] >= job.run_at.timestamp() for job in timed)
    assert all(job.run_at.timestamp() >= began + 1.5 * LEASE for job in timed[1:])
    assert [cluster.client.get(job.id).attempt for job in far] == [0] * len(far)
    assert journal.runs("of a") + journal.runs("of b") == [(a.pid, 1), (b.pid, 1)]
    assert members(url) == before
