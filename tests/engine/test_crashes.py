"""Engines are killed and frozen."""

import contextlib
import signal
import time

import pytest
import sqlalchemy as sa

from mistral_sched import CaptureLost, current_job
from tests.support import jobs
from tests.support.engines import LEASE, NEVER, NO_RESCUE
from tests.support.waiting import wait_until


class DyingContext:
    """A request context that kills its engine just before or just after a job's body."""

    def __init__(self, moment):
        self.moment = moment

    def save(self):
        return None

    @contextlib.contextmanager
    def restore(self, saved):
        if self.moment == "after the body":
            yield
        jobs.die()


def schedule_and_die(scheduler, job):
    scheduler.schedule(job)
    jobs.die()


def write_effect(url, **reporting):
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    with jobs.reported(**reporting) as journal:
        try:
            with engine.begin() as connection:
                connection.exec_driver_sql(f"INSERT INTO effects VALUES ({current_job().attempt})")
                current_job().complete(connection)
        except CaptureLost:
            journal.record("capture lost", reporting["name"])


def fail_first_attempt(**reporting):
    with jobs.reported(**reporting):
        pass
    if current_job().attempt == 1:
        raise RuntimeError("too late to count")


def effects(sql):
    return sql.exec_driver_sql("SELECT attempt FROM effects").scalars().all()


def address(host):
    return host.url.render_as_string(hide_password=False)


def freeze_between_writes(engine, sql):
    """SQLite has one write lock, and a process frozen with it stops all the others."""
    embedded = sql.dialect.name == "sqlite"
    if embedded:
        sql.exec_driver_sql("BEGIN IMMEDIATE")
    engine.freeze()
    if embedded:
        sql.exec_driver_sql("COMMIT")


@pytest.mark.any_store
def test_peer_finishes_jobs_of_engines_killed_after_insert_capture_or_body(cluster, journal):
    def victim(moment):  # It must not take the job of an earlier one.
        return cluster.start(context=DyingContext(moment), session_locks=False, **NO_RESCUE)

    victims = [victim(moment) for moment in (None, "after the capture", "after the body")]
    with pytest.raises(EOFError):
        victims[0].call(schedule_and_die, cluster.job("after the insert", run_after=LEASE))
    with contextlib.suppress(EOFError):
        victims[1].schedule(cluster.job("after the capture"))
    with contextlib.suppress(EOFError):
        victims[2].schedule(cluster.job("after the body"))
    assert [victim.wait() for victim in victims] == [-signal.SIGKILL] * 3

    b = cluster.start()
    cluster.drain()

    assert journal.runs("after the insert", "end") == [(b.pid, 1)]
    assert journal.runs("after the capture", "end") == [(b.pid, 2)]
    assert journal.runs("after the body", "end") == [(victims[2].pid, 1), (b.pid, 2)]


@pytest.mark.stores("mysql")
def test_job_that_completed_in_its_transaction_is_not_rerun_after_a_kill(cluster, host, sql):
    cluster.client.schedule(cluster.job("once", write_effect, url=address(host)))

    with contextlib.suppress(EOFError):
        cluster.start(context=DyingContext("after the body"))

    assert cluster.engines[0].wait() == -signal.SIGKILL
    assert cluster.client.list_jobs() == []
    assert effects(sql) == [1]


def test_thawed_engine_is_told_to_stop_and_its_writes_change_nothing(
    cluster, journal, host, sql, store_name
):
    # Either timeout is enough for a takeover. The stores share the two cases between them.
    unused = "captured_job_timeout" if store_name == "postgresql" else "engine_timeout"
    cluster.options |= {unused: NEVER, "store_timeout": 2 * LEASE}
    a = cluster.start()
    stored = [
        cluster.hold(a, "obeys", obedient=True),
        cluster.hold(a, "returns"),
        cluster.hold(a, "raises", func=fail_first_attempt),
        cluster.hold(a, "completes", func=write_effect, url=address(host)),
    ]
    b = cluster.start()

    freeze_between_writes(a, sql)
    for job in stored[1:]:  # so that these race with the engine's finding out
        journal.open_gate(job.key, a.pid)
    time.sleep(2 * LEASE)
    journal.wait_for("start", count=2 * len(stored))
    owner = cluster.client.get(stored[0].id).owner
    a.thaw()
    journal.wait_for("end", count=len(stored))
    a.terminate()  # which writes every outcome that it has

    assert a.wait() == 0
    assert journal.runs("obeys", "told to stop") == [(a.pid, 1)]
    assert [event.pid for event in journal.events("capture lost")] == [a.pid]
    left = [(job.state, job.attempt, job.owner) for job in cluster.client.list_jobs()]
    assert left == [("running", 2, owner)] * len(stored)

    journal.open_gate(jobs.EVERY_GATE)
    cluster.drain()
    assert cluster.client.list_jobs() == []
    assert [journal.runs(job.key) for job in stored] == [[(a.pid, 1), (b.pid, 2)]] * len(stored)
    assert effects(sql) == [2]


@pytest.mark.stores("postgresql")
def test_job_that_kills_its_engine_fails_and_its_neighbours_are_not_blamed(cluster, journal):
    redeliveries = 2
    cluster.options |= {"max_deliveries": redeliveries, "in_memory_workers": 21}
    ordinary = [cluster.job(f"job-{n}", gate="ordinary", seconds=0.02) for n in range(20)]
    poison = cluster.job("poison", jobs.crash)
    cluster.client.schedule_many([*ordinary[:10], poison, *ordinary[10:]])

    def supervise():
        if not any(engine.alive for engine in cluster.engines):
            # Until then the others are held, so that they are in as many crashes as can be.
            if len(cluster.engines) == redeliveries:
                journal.open_gate("ordinary")
            with contextlib.suppress(EOFError):
                cluster.start(engine_timeout=LEASE / 2)
        return not cluster.client.has_scheduled_jobs()

    wait_until(supervise, timeout=90)

    [failed] = cluster.client.list_jobs()
    assert (failed.key, failed.state) == ("poison", "failed")
    assert "max_deliveries" in failed.error
    assert journal.counts("start")["poison"] == 1 + redeliveries
    assert set(journal.counts("end")) == {job.key for job in ordinary}
    assert max(event.attempt for event in journal.events("end")) > redeliveries
