"""There are more jobs than an engine may keep in memory."""

import time

import pytest

from tests.support.engines import NO_RESCUE

WEEK = 7 * 24 * 3600


def count_timers(scheduler):
    return len(scheduler._engine.queues["default"].timers)


@pytest.mark.stores("sqlite")
@pytest.mark.slow
def test_million_distant_jobs_fill_no_memory_and_hold_up_no_job_or_stop(cluster, journal, sql):
    sql.exec_driver_sql("PRAGMA synchronous = OFF")
    sql.exec_driver_sql(
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1000000) "
        "INSERT INTO scheduled_jobs (id, run_at, func_name) "
        "SELECT printf('%07d', i), ?, 'app.run' FROM n",
        (time.time() + WEEK,),
    )
    cluster.client.schedule(cluster.job("found at start"))
    a = cluster.start(max_in_memory_jobs=100, **NO_RESCUE)
    a.schedule_many([cluster.job("next week", run_after=WEEK)] * 1000)
    a.schedule(cluster.job("by its timer", run_after=0.1))

    journal.wait_for("end", count=2)
    assert a.call(count_timers) <= 100
    a.terminate()

    assert a.wait() == 0
    assert journal.counts("start") == {"found at start": 1, "by its timer": 1}
    # The engine took none of the million, and rewrote none of its own to give them up.
    counts = sql.exec_driver_sql("SELECT count(*), count(owner) FROM scheduled_jobs").one()
    assert counts == (1_001_000, 1000)


@pytest.mark.any_store
def test_jobs_beyond_max_in_memory_jobs_run_without_a_poll(cluster, journal):
    a = cluster.start(max_in_memory_jobs=8, **NO_RESCUE)
    # Latest first, and five to each instant, so that the limit falls among equals.
    jobs = [cluster.job(f"job-{n}", run_after=1 - n // 5 / 20) for n in range(60)]

    stored = a.schedule_many(jobs)
    assert a.call(count_timers) <= 8
    cluster.drain()

    assert journal.counts("start") == {job.key: 1 for job in jobs}
    due = {job.key: job.run_at.timestamp() for job in stored}
    assert [event for event in journal.events("start") if event.time < due[event.name]] == []
