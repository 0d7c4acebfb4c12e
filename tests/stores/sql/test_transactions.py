"""Jobs that are scheduled and completed in the host's own SQL transactions."""

from datetime import datetime, timezone

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from mistral_sched import CaptureLost, Retry, SchedulerError, SchedulerJob, current_job
from mistral_sched.records import Edit
from mistral_sched.stores.sql import schema
from mistral_sched.testing.conformance import jobs
from mistral_sched.testing.conformance.controls import controlled, default_only
from mistral_sched.testing.conformance.harness import (
    HOUR,
    call,
    finish,
    ids,
    note,
    run,
    run_to_failure,
    started,
)
from tests.support.behaviour import *  # noqa: F403
from tests.support.databases import read_notes, write_note
from tests.support.waiting import wait_until


@pytest.fixture(params=[orm.Session, sa.Connection])
def session(request, host_engine):
    with request.param(host_engine) as session:
        yield session


def test_jobs_share_the_fate_of_their_transaction(scheduler, session, host_engine, journal):
    write_note(session, "rolled back")
    scheduler.schedule_many([note("rolled back")] * 2, session=session)
    session.rollback()

    write_note(session, "committed")
    with session.begin_nested():
        released = scheduler.schedule(note("released"), session=session)
    savepoint = session.begin_nested()
    scheduler.schedule(note("undone"), session=session)
    savepoint.rollback()
    plain = scheduler.schedule(note("plain"), session=session)
    assert (scheduler.list_jobs(), read_notes(host_engine), journal.values) == ([], [], [])
    session.commit()

    finish(scheduler, released, plain)
    scheduler.stop(graceful=True)
    assert sorted(journal.values) == ["plain", "released"]
    assert (scheduler.list_jobs(), read_notes(host_engine)) == ([], ["committed"])


@pytest.mark.stores("postgresql")
def test_a_job_waits_for_the_outermost_commit(scheduler, host_engine, journal):
    with host_engine.begin() as connection:
        with orm.Session(connection, join_transaction_mode="create_savepoint") as session:
            job = scheduler.schedule(note("inside"), session=session)
            session.commit()
        run(scheduler, note("outside", after=0.05))
    finish(scheduler, job)

    assert journal.values == ["outside", "inside"]


@default_only
@pytest.mark.stores("mysql")
def test_one_and_two_phase_commits_are_both_noticed(make, host_engine, journal):
    scheduler = started(make(fixed_delay=HOUR))
    with host_engine.connect() as connection:
        if connection.exec_driver_sql("SHOW VARIABLES LIKE 'wsrep_on'").all() == [
            ("wsrep_on", "ON")
        ]:
            pytest.skip("Galera has no two-phase commit")
        connection.rollback()
        for begin in (connection.begin, connection.begin_twophase, connection.begin):
            with begin():
                job = scheduler.schedule(note(begin.__name__), session=connection)
            finish(scheduler, job)

        prepared = connection.begin_twophase()
        scheduler.schedule(note("rolled back"), session=connection)
        prepared.prepare()
        prepared.rollback()

    with orm.Session(host_engine, twophase=True) as session:
        job = scheduler.schedule(note("session"), session=session)
        session.commit()
    finish(scheduler, job)

    assert journal.values == ["begin", "begin_twophase", "begin", "session"]
    assert scheduler.list_jobs() == []


def test_a_connection_in_autocommit_mode_needs_no_commit(scheduler, host_engine, journal):
    with host_engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        finish(scheduler, scheduler.schedule(note("ran"), session=connection))

    assert journal.values == ["ran"]


@pytest.mark.stores("postgresql")
def test_a_job_committed_after_its_engine_stopped_goes_to_a_peer(
    scheduler, make, host_engine, journal
):
    with host_engine.begin() as connection:
        job = scheduler.schedule(note("ran"), session=connection)
        scheduler.stop(graceful=True)
        peer = started(make())
    finish(peer, job)

    assert journal.values == ["ran"]


def test_the_provided_session_is_joined_and_sees_its_own_jobs(make, client, host_engine):
    ambient = [None]
    scheduler = make(session_provider=lambda: ambient[-1])
    alone = scheduler.schedule(note())
    with orm.Session(host_engine) as session:
        ambient.append(session)
        scheduler.schedule(note(key="kept"))
        savepoint = session.begin_nested()
        scheduler.schedule(note(key="undone"))
        savepoint.rollback()

        assert scheduler.has_scheduled_jobs(key="kept", processing=False)
        assert not scheduler.has_scheduled_jobs(key="kept", processing=True)
        assert not scheduler.has_scheduled_jobs(key="undone")
        assert not client.has_scheduled_jobs(key="kept")
        session.rollback()
        assert not scheduler.has_scheduled_jobs(key="kept")

    assert ids(client.list_jobs()) == [alone.id]


@pytest.mark.stores("sqlite")
def test_a_session_that_is_passed_wins_over_the_provided_one(make, host_engine):
    with orm.Session(host_engine) as ambient, host_engine.begin() as passed:
        scheduler = make(session_provider=lambda: ambient)
        job = scheduler.schedule(note(), session=passed)
        assert not ambient.in_transaction()

    assert ids(scheduler.list_jobs()) == [job.id]


@pytest.mark.stores("postgresql", "mysql")
def test_an_old_snapshot_does_not_show_a_started_job_as_waiting(client, make, host_engine, journal):
    job = client.schedule(call(jobs.hold, key="k"))
    with host_engine.connect().execution_options(isolation_level="REPEATABLE READ") as connection:
        caller = make(session_provider=lambda: connection)
        caller.schedule(note(key="other", after=HOUR))
        connection.execute(sa.select(schema.jobs)).all()
        assert caller.has_scheduled_jobs(key="k", processing=False)
        client.start()
        wait_until(lambda: job.id in journal.values)

        assert not caller.has_scheduled_jobs(key="k", processing=False)


def test_complete_removes_the_job_together_with_its_effects(scheduler, host_engine, journal):
    def body():
        job = current_job()
        with orm.Session(host_engine) as session, session.begin():
            write_note(session, "effect")
            job.complete(session)
            job.scheduler.schedule(note("next"), session=session)
            jobs.note(scheduler.get(job.id).state)
        raise RuntimeError("too late to matter")

    journal.action = body
    run(scheduler, call(jobs.act))
    wait_until(lambda: "next" in journal.values)
    scheduler.stop(graceful=True)

    assert journal.values == ["running", "next"]
    assert (scheduler.list_jobs(), read_notes(host_engine)) == ([], ["effect"])


def test_a_completion_that_is_rolled_back_does_not_count(scheduler, host_engine, journal):
    def body():
        with host_engine.begin() as connection:
            write_note(connection, "effect")
            current_job().complete(connection)
            raise RuntimeError("before the commit")

    journal.action = body

    assert "before the commit" in run_to_failure(scheduler, call(jobs.act)).error
    assert read_notes(host_engine) == []


@pytest.mark.stores("sqlite")
def test_a_job_told_to_stop_that_rolls_back_its_completion_is_kept(scheduler, host_engine, journal):
    def body():
        job = current_job()
        with host_engine.connect() as connection:
            job.complete(connection)
            scheduler.stop()
            jobs.note(job.should_stop)
            connection.rollback()

    journal.action = body
    job = scheduler.schedule(call(jobs.act))
    wait_until(lambda: journal.values)
    scheduler.stop(graceful=True)

    assert journal.values == [True]
    assert ids(scheduler.list_jobs(state="waiting")) == [job.id]


@pytest.mark.parametrize("scheduler_type", ["default"])
def test_complete_raises_capture_lost_once_the_job_is_stolen(
    scheduler, make, host_engine, journal, monkeypatch
):
    def body():
        job = current_job()
        jobs.note(f"began {job.attempt}")
        # The first attempt tries to complete while the second is running.
        wait_until(lambda: ("began 2" if job.attempt == 1 else "lost 1") in journal.values)
        try:
            with host_engine.begin() as connection:
                write_note(connection, f"effect {job.attempt}")
                job.complete(connection)
        except CaptureLost:
            jobs.note(f"lost {job.attempt}")
            raise

    journal.action = body
    # No renewals, and no thief yet: Galera fails a write that meets another node's on one row.
    monkeypatch.setattr(type(scheduler.store), "renew", lambda store, captures: {})
    job = scheduler.schedule(call(jobs.act))
    wait_until(lambda: journal.values)
    with host_engine.begin() as connection:  # as if its engine had been frozen for a day
        a_day_earlier = schema.jobs.c.captured_at - 24 * HOUR
        connection.execute(schema.jobs.update().values(captured_at=a_day_earlier))
    thief = started(make(fixed_delay=0.05, heartbeat_interval=HOUR / 2))
    finish(thief, job)

    assert journal.values == ["began 1", "began 2", "lost 1"]
    assert read_notes(host_engine) == ["effect 2"]


def test_completing_twice_raises_capture_lost(scheduler, host_engine, journal):
    def body():
        with host_engine.begin() as connection:
            current_job().complete(connection)
        with host_engine.begin() as connection, pytest.raises(CaptureLost) as raised:
            current_job().complete(connection)
        jobs.note(str(raised.value))

    journal.action = body
    job = run(scheduler, call(jobs.act))

    assert job.id in wait_until(lambda: journal.values)[0]


@pytest.mark.stores("postgresql", "mysql")
def test_writes_to_most_of_a_table_do_not_wait_for_an_open_transaction(
    client, host_engine, scheduler_type
):
    """A planner would rather scan such a table, and a scan meets the uncommitted row."""
    store, due = client.store, [note(run_at=datetime(2000, 1, 1, tzinfo=timezone.utc))] * 3
    with host_engine.begin() as connection:
        client.schedule(note(after=60), session=connection)
        stored = {job.id for job in client.schedule_many(due)}
        if scheduler_type == "legacy":
            captured = store.capture_due(3)
        else:
            captured = store.capture("me", list(stored), 0, from_anyone=True)
        assert store.renew(captured).keys() == stored
        assert store.change([Edit(job, None) for job in captured]) == stored


@default_only
@pytest.mark.stores("postgresql", "mysql")
@pytest.mark.parametrize("in_session", [False, True])
def test_cancelling_most_of_a_table_does_not_wait_for_an_open_transaction(
    client, host_engine, in_session
):
    client.schedule_many([note(after=HOUR, key="k")] * 1000)
    with host_engine.begin() as other, host_engine.begin() as own:
        client.schedule(note(after=HOUR), session=other)
        assert client.cancel_all(key="k", session=own if in_session else None) == 1000


@default_only
def test_a_record_shares_the_fate_of_the_completing_transaction(scheduler, host_engine, journal):
    def body():
        job = current_job()
        with host_engine.begin() as connection:
            job.complete(connection, result={"attempt": job.attempt})
            assert job.attempt > 1

    journal.action = body
    job = scheduler.schedule(controlled(jobs.act, keep=HOUR, retry=Retry(delay=0)))
    assert scheduler.result(job.id, jobs.PATIENCE) == {"attempt": 2}
    scheduler.stop(graceful=True)
    assert [(r.attempt, r.key, r.result) for r in scheduler.history()] == [(2, "k", {"attempt": 2})]


@default_only
def test_a_last_run_is_the_one_that_committed(scheduler, host_engine, journal):
    def body():
        with host_engine.begin() as connection:
            current_job().complete(connection, result=42)
        raise RuntimeError("too late to matter")

    journal.action = body
    scheduler.add_recurring("nightly", controlled(jobs.act, keep=HOUR), every=HOUR)
    finish(scheduler, scheduler.run_recurring("nightly"))
    scheduler.stop(graceful=True)
    last_run = wait_until(lambda: scheduler.list_recurring()[0].last_run)
    assert (last_run.outcome, last_run.result) == ("done", 42)


@default_only
def test_a_group_includes_the_legacy_table(make, client, session):
    make(scheduler_type="legacy").schedule_many([note(key=key) for key in "aabc"])
    assert client.cancel_all(key="a", queue="mail") == client.retry_all(key="a") == 0
    assert client.cancel_all(key="a") == 2
    assert client.cancel_all(func_name=jobs.note, key="b", session=session) == 1
    session.commit()
    assert [job.key for job in client.list_jobs()] == ["c"]


@default_only
def test_a_group_changes_with_its_transaction(scheduler, session, journal):
    failed = run_to_failure(scheduler, controlled(jobs.fail, key="broken"))
    journal.gate.set()
    kept = controlled(jobs.note, after=HOUR, keep=HOUR)
    scheduler.schedule(kept)
    for end, records in ((session.rollback, 0), (session.commit, 2)):
        scheduler.schedule(kept, session=session)
        assert scheduler.cancel_all(key="k", session=session) == 2
        assert scheduler.retry_all(key="broken", session=session) == 1
        end()
        assert len(scheduler.history(key="k")) == records
    finish(scheduler, failed)
    assert scheduler.list_jobs() == []


@pytest.mark.parametrize("scheduler_type", ["legacy"])
def test_the_legacy_scheduler_refuses_by_name(scheduler, make, journal):
    refused = {
        "keep": lambda: scheduler.schedule(controlled(jobs.note, keep=1)),
        "typed": lambda: scheduler.schedule(SchedulerJob.call(jobs.note)),
        "result": lambda: scheduler.result("id"),
        "history": scheduler.history,
        "cancel_all": lambda: scheduler.cancel_all(key="k"),
        "finished_job_retention": lambda: make(finished_job_retention=1),
    }
    for name, attempt in refused.items():
        with pytest.raises(SchedulerError, match=f"(?=.*legacy).*{name}"):
            attempt()
    assert "RetryAfter" in run_to_failure(scheduler, call(jobs.postpone, seconds=1, times=1)).error
    assert "no progress" in run_to_failure(scheduler, call(jobs.report_progress)).error
