"""The job controls across processes, and through crashes."""

import itertools
from dataclasses import replace
from operator import methodcaller

import pytest
import sqlalchemy as sa

from mistral_sched import JobFailed, Retry, SchedulerJob, current_job
from tests.support import jobs
from tests.support.engines import NEVER, PATIENCE
from tests.support.journal import Journal
from tests.support.manual import ManualClock, ManualEngine
from tests.support.waiting import wait_until


def fail(**reporting):
    with jobs.reported(**reporting):
        raise RuntimeError("as planned")


def tick(directory, name):
    job = current_job()
    Journal(directory).record("tick", name, due=job.scheduler.get(job.id).run_at.timestamp())


def commit_and_die(scheduler, url, many):
    with sa.create_engine(url).connect() as connection:
        scheduler.schedule_many(many, session=connection)
        connection.connection.commit()  # the driver's own, which the scheduler does not hear
    jobs.die()


def test_a_timer_does_nothing_once_its_job_is_cancelled_or_postponed(cluster, journal):
    engine = cluster.start(in_memory_workers=1)
    cluster.hold(engine, "busy")
    cancelled, postponed, _ = engine.schedule_many(
        map(cluster.job, ["cancelled", "postponed", "last"])
    )
    assert cluster.client.cancel(cancelled.id)
    assert cluster.client.reschedule(postponed.id, NEVER)
    journal.open_gate("busy")
    journal.wait_for("end", "last")
    assert journal.counts("start") == {"busy": 1, "last": 1}


def test_a_cancelled_job_does_not_start_again_when_its_engine_dies(cluster, journal):
    doomed = cluster.start()
    job = cluster.hold(doomed, "held")
    assert not cluster.client.cancel(job.id)
    doomed.kill()
    cluster.start()
    cluster.drain()
    assert journal.counts("start") == {"held": 1}


def test_crashes_use_up_none_of_a_jobs_attempts(cluster, journal):
    doomed = cluster.start()
    job = doomed.schedule(replace(cluster.job("job", fail, gate="go"), retry=Retry(2, delay=0)))
    journal.wait_for("start")
    doomed.kill()
    journal.open_gate("go")
    cluster.start()
    with pytest.raises(JobFailed):
        cluster.client.wait(job.id, PATIENCE)
    kept = cluster.client.get(job.id)
    assert (kept.attempt, kept.failures) == (3, 2)


@pytest.mark.parametrize("if_waiting", ["skip", "replace"])
def test_a_recovered_job_and_one_that_waits_with_its_key_both_run(cluster, journal, if_waiting):
    first, second = (
        replace(cluster.job(name, gate="go"), key="k", if_waiting=if_waiting) for name in "12"
    )
    doomed = cluster.start(in_memory_workers=1)
    doomed.schedule(first)
    journal.wait_for("start")
    doomed.schedule(second)
    doomed.kill()
    journal.open_gate("go")
    cluster.start()
    cluster.drain()
    assert journal.counts("end") == {"1": 1, "2": 1}


def test_a_serial_job_keeps_its_turn_when_its_engine_dies(cluster, journal):
    doomed = cluster.start()
    doomed.schedule_many(
        replace(cluster.job(name, gate=name), key="k", serial=True) for name in "12"
    )
    journal.wait_for("start", "1")
    heir = cluster.start()
    doomed.kill()
    journal.wait_for("start", "1", count=2)
    cluster.client.wait(heir.schedule(cluster.job("bystander", run_after=0.5)).id, PATIENCE)
    assert journal.runs("2") == []
    journal.open_gate(jobs.EVERY_GATE)
    cluster.drain()
    assert journal.counts("end") == {"1": 1, "bystander": 1, "2": 1}


def test_heartbeats_settle_the_keys_of_a_caller_that_died_after_its_commit(cluster, journal, host):
    many = [
        replace(cluster.job(name), key="k", if_waiting="replace", serial=True) for name in "123"
    ]
    with pytest.raises(EOFError):
        cluster.start().call(commit_and_die, host.url, many)
    assert [job.blocked for job in cluster.client.list_jobs()] == [True] * 3
    cluster.start(fixed_delay=NEVER)
    cluster.drain()
    assert journal.counts("start") == {"3": 1}


@pytest.mark.slow
def test_four_processes_share_one_schedule_and_outlive_each_other(cluster, journal):
    engines = [cluster.start() for _ in range(4)]
    for engine in engines:
        engine.call(methodcaller("add_recurring", "n", cluster.job("n", tick), every=0.1))
    journal.wait_for("tick", count=10)
    ticks = sorted(event.due for event in journal.events("tick"))
    assert all(later - earlier > 0.099 for earlier, later in itertools.pairwise(ticks))

    for engine in engines[:3]:
        engine.kill()
    journal.wait_for("tick", count=len(journal.events("tick")) + 5)
    assert [schedule.name for schedule in cluster.client.list_recurring()] == ["n"]


@pytest.mark.slow
def test_thirty_ticks_on_four_engines_make_thirty_runs(url, cluster, journal):
    clock = ManualClock()
    began = clock.now
    engines = [ManualEngine(url, clock) for _ in range(4)]
    for engine in engines:
        engine.scheduler.add_recurring("n", cluster.job("n", tick), every=1)
    for second in range(1, 31):
        clock.now = began + second
        for engine in (engines[second % 4 :] + engines[: second % 4]) * 2:
            engine.turn()
            clock.now = began + second
    for engine in engines:
        engine.stop()
    assert [event.due - began for event in journal.events("tick")] == list(range(1, 31))


def test_the_legacy_scheduler_keeps_and_reports_what_it_cannot_run(cluster, journal):
    kept = cluster.client.schedule_many(
        replace(cluster.job(name), **{name: value})
        for name, value in {"retry": Retry(), "serial": True}.items()
    )
    cluster.client.add_recurring("n", cluster.job("n", tick), every=0.1)
    plain = cluster.client.schedule(cluster.job("plain"))
    legacy = cluster.start(scheduler_type="legacy")
    cluster.client.wait(plain.id, PATIENCE)
    for named in (*(job.id for job in kept), "the schedule n"):
        legacy.wait_for_log(named)
    assert (journal.counts("start"), journal.counts("tick")) == ({"plain": 1}, {})

    cluster.start()
    journal.wait_for("tick")
    wait_until(lambda: journal.counts("end") == {"plain": 1, "retry": 1, "serial": 1})


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    "text",
    [
        "{",
        '{"from_the_future": 1}',
        '{"retry": {"attempts": -1}}',
        '{"limit": ["k"]}',
    ],
)
def test_corrupt_options_fail_their_job_and_free_its_key(url, sql, text):
    engine = ManualEngine(url, ManualClock())
    job = SchedulerJob(func_name="time.time", key="k", serial=True)
    bad, _ = engine.scheduler.schedule_many([job] * 2)
    update = sa.text("UPDATE scheduled_jobs SET options = :text WHERE id = :id")
    sql.execute(update, {"text": text, "id": bad.id})
    for _ in range(3):
        engine.turn()
    (kept,) = engine.scheduler.list_jobs()
    engine.stop()
    assert (kept.id, kept.attempt) == (bad.id, 0)
    assert "options are corrupt" in kept.error
