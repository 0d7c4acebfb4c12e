"""The job controls in the host's own SQL transactions."""

import pytest

from mistral_sched import CaptureLost, current_job
from mistral_sched.testing.conformance import jobs
from mistral_sched.testing.conformance.controls import (
    START,
    controlled,
    default_only,
    noting,
    waiting,
)
from mistral_sched.testing.conformance.harness import HOUR, begin, finish, note, run, started
from tests.support.behaviour import *  # noqa: F403
from tests.support.databases import read_notes, write_note
from tests.support.waiting import wait_until


@pytest.fixture
def connection(host_engine):
    with host_engine.connect() as connection:
        yield connection


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_changes_share_the_fate_of_their_transaction(scheduler, connection, ending):
    cancelled, moved = scheduler.schedule_many([note(after=HOUR)] * 2)
    own = scheduler.schedule(note(), session=connection)
    assert scheduler.cancel(own.id, session=connection)
    assert scheduler.cancel(cancelled.id, session=connection)
    assert scheduler.reschedule(moved.id, run_at=START, session=connection)
    getattr(connection, ending)()

    left = {job.id: job.run_at == START for job in scheduler.list_jobs()}
    unchanged = {cancelled.id: False, moved.id: False}
    assert left == ({moved.id: True} if ending == "commit" else unchanged)


@pytest.mark.stores("postgresql", "mysql")
def test_a_job_that_falls_due_awaits_the_fate_of_its_cancel(make, connection, journal):
    scheduler = make()
    job = scheduler.schedule(note("spared"))
    assert scheduler.cancel(job.id, session=connection)
    run(started(scheduler), note("later", after=0.05))
    connection.rollback()
    finish(scheduler, job)
    assert journal.values == ["later", "spared"]


@default_only
def test_a_running_job_hears_of_a_cancel_after_its_commit(scheduler, connection, journal):
    job = begin(scheduler, jobs.hold_until_told)
    assert not scheduler.cancel(job.id, session=connection)
    connection.commit()
    finish(scheduler, job)
    assert journal.values == [job.id, "told to stop"]


@default_only
@pytest.mark.parametrize(("if_waiting", "left"), [("skip", "old"), ("replace", "new")])
def test_a_key_is_settled_after_the_commit_or_never(client, connection, if_waiting, left):
    old = client.schedule(noting("old"))
    client.schedule(noting("undone", if_waiting=if_waiting), session=connection)
    connection.rollback()
    assert waiting(client) == ["old"]

    new = client.schedule(noting("new", if_waiting=if_waiting), session=connection)
    assert new.id != old.id
    connection.commit()
    wait_until(lambda: waiting(client) == [left])


@default_only
@pytest.mark.stores("postgresql", "mysql")
@pytest.mark.parametrize("if_waiting", ["skip", "replace"])
def test_open_transactions_on_one_key_neither_wait_nor_fail(client, host_engine, if_waiting):
    with host_engine.begin() as first, host_engine.begin() as second:
        for session in (first, second, None, first):
            client.schedule(noting("one", if_waiting=if_waiting), session=session)
    wait_until(lambda: waiting(client) == ["one"])


def test_a_job_that_has_timed_out_cannot_complete(manual, host_engine, journal):
    def complete_too_late():
        manual.advance(6)
        with pytest.raises(CaptureLost), host_engine.begin() as connection:  # noqa: PT012
            write_note(connection, "effect")
            current_job().complete(connection)
        jobs.note("refused")

    journal.action = complete_too_late
    job = manual.schedule(controlled(jobs.act, timeout=5))
    manual.run_due()
    assert (journal.values, read_notes(host_engine)) == (["refused"], [])
    assert manual.get(job.id).state == "failed"


@default_only
def test_a_serial_job_that_completes_itself_passes_the_turn_on(make, host_engine, journal):
    def complete():
        with host_engine.begin() as connection:
            current_job().complete(connection)

    journal.action = complete
    scheduler = started(make(heartbeat_interval=HOUR / 2))
    finish(scheduler, *scheduler.schedule_many([controlled(jobs.act, serial=True)] * 3))
