"""Nothing is broken, only slow or far off: each job starts once, where it was scheduled."""

import os
import time
from datetime import timedelta

import pytest

from tests.support.engines import LEASE, NEVER, NO_RESCUE
from tests.support.waiting import wait_until

HEARTBEATS = "SELECT 1 FROM scheduler_nodes WHERE heartbeat_at > started_at"


def wait_while_renewed(cluster, stored, leases):
    """Return once the job's capture has been kept fresh for so many timeouts."""
    until = cluster.client.get(stored.id).captured_at + timedelta(seconds=leases * LEASE)

    def renewed():
        captured_at = cluster.client.get(stored.id).captured_at
        assert captured_at is not None, "the job was stolen"
        return captured_at >= until

    wait_until(renewed, timeout=leases * LEASE + 30)


@pytest.mark.stores("sqlite")
@pytest.mark.slow
def test_job_due_ten_timeouts_ahead_runs_once_from_its_own_timer(cluster, journal):
    a = cluster.start(fixed_delay=NEVER)
    cluster.start(pickup_job_after=LEASE)
    stored = a.schedule(cluster.job("distant", run_after=10 * LEASE))

    time.sleep(10 * LEASE - 1)
    cluster.drain()

    assert journal.runs("distant") == [(a.pid, 1)]
    assert journal.wait_for("start").time >= stored.run_at.timestamp()


@pytest.mark.stores("mysql")
@pytest.mark.slow
def test_healthy_job_of_five_timeouts_starts_once_while_a_peer_polls(cluster, journal):
    a, _ = cluster.start(), cluster.start(pickup_job_after=LEASE)

    wait_while_renewed(cluster, cluster.hold(a, "long"), leases=5)
    journal.open_gate("long")
    cluster.drain()

    assert journal.runs("long") == [(a.pid, 1)]


@pytest.mark.stores("postgresql")
def test_renewals_land_while_every_worker_and_host_connection_is_busy(cluster, journal, host):
    a = cluster.scheduler(host, in_memory_workers=2)
    a.start()
    cluster.start()

    with host.begin(), host.begin():
        assert host.pool.checkedout() == host.pool.size()
        cluster.hold(a, "first")
        wait_while_renewed(cluster, cluster.hold(a, "second"), leases=5)
    journal.open_gate("first")
    journal.open_gate("second")
    cluster.drain()

    assert journal.runs("first") == journal.runs("second") == [(os.getpid(), 1)]


@pytest.mark.stores("postgresql")
def test_graceful_stop_keeps_a_job_of_three_timeouts_to_its_end(cluster, journal):
    a, _ = cluster.start(), cluster.start()
    stored = cluster.hold(a, "long", obedient=True)

    a.terminate()
    wait_while_renewed(cluster, stored, leases=3)
    journal.open_gate("long")

    assert a.wait() == 0
    assert cluster.client.get(stored.id) is None
    assert journal.runs("long") == journal.runs("long", "end") == [(a.pid, 1)]
    assert journal.events("told to stop") == []


@pytest.mark.stores("sqlite")
@pytest.mark.slow
def test_twenty_one_second_jobs_on_two_workers_all_run_however_late(cluster, journal):
    a = cluster.start(in_memory_workers=2, fixed_delay=NEVER)
    jobs = [cluster.job(f"job-{n}", run_after=0.1, seconds=1) for n in range(20)]

    a.schedule_many(jobs)
    cluster.drain()

    assert journal.counts("start") == journal.counts("end") == {job.key: 1 for job in jobs}
    assert len({event.thread for event in journal.events("start")}) == 2


def stop_listening(scheduler):
    scheduler._engine._hints.stop()
    scheduler._engine._hints.join()


@pytest.mark.stores("mysql")
def test_overdue_job_of_a_busy_engine_is_stolen_only_after_pickup_job_after(cluster, journal, sql):
    # It never hears of its peer, or it would give the job up unasked.
    a = cluster.start(in_memory_workers=1, heartbeat_interval=NEVER / 2, **NO_RESCUE)
    a.call(stop_listening)
    wait_until(lambda: sql.exec_driver_sql(HEARTBEATS).first())
    b = cluster.start(pickup_job_after=1, engine_timeout=NEVER, captured_job_timeout=NEVER)
    cluster.hold(a, "blocker")
    stored = a.schedule(cluster.job("overdue"))

    started = journal.wait_for("start", "overdue")
    journal.open_gate("blocker")
    cluster.drain()

    assert started.time >= stored.run_at.timestamp() + 1
    assert journal.runs("overdue") == [(b.pid, 1)]
