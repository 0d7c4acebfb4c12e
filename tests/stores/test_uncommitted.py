"""A job scheduled in the caller's transaction shares its fate."""

import contextlib
import time

import pytest
from sqlalchemy.orm import Session

from tests.support.engines import NO_RESCUE


@pytest.fixture
def scheduler(cluster):
    scheduler = cluster.scheduler(**NO_RESCUE)
    scheduler.start()
    return scheduler


def roll_back(session, schedule):
    schedule(session)
    session.rollback()


def close_without_commit(session, schedule):
    schedule(session)
    session.close()


def raise_in_a_savepoint_then_commit(session, schedule):
    with contextlib.suppress(LookupError), session.begin_nested():
        schedule(session)
        raise LookupError
    session.commit()


def release_a_savepoint_then_roll_back(session, schedule):
    with session.begin_nested():
        schedule(session)
    session.rollback()


def commit_inside_a_transaction_that_rolls_back(session, schedule):
    with Session(session.connection()) as inner:
        schedule(inner)
        inner.commit()
    session.rollback()


def lose_the_connection(session, schedule):
    schedule(session)
    session.connection().invalidate()


def roll_back_behind_sqlalchemy_then_commit(session, schedule):
    """As a server does to the victim of a deadlock."""
    schedule(session)
    session.connection().connection.dbapi_connection.rollback()
    session.commit()


WAYS_TO_UNDO = (
    roll_back,
    close_without_commit,
    raise_in_a_savepoint_then_commit,
    release_a_savepoint_then_roll_back,
    commit_inside_a_transaction_that_rolls_back,
    lose_the_connection,
    roll_back_behind_sqlalchemy_then_commit,
)


def test_due_job_starts_on_its_transactions_late_commit(cluster, journal, scheduler, host):
    with Session(host) as session, session.begin():
        scheduler.schedule(cluster.job("late"), session=session)
        time.sleep(2)
        committing_at = time.time()
    cluster.drain()

    [started] = journal.events("start")
    assert started.time >= committing_at


def test_job_never_starts_if_its_transaction_is_undone(cluster, journal, scheduler, host):
    for undo in WAYS_TO_UNDO:
        job = cluster.job(undo.__name__)
        with Session(host) as session:
            # Python's SQLite driver begins a transaction only at the first write.
            session.connection().exec_driver_sql("INSERT INTO effects VALUES (0)")
            undo(session, lambda session, job=job: scheduler.schedule(job, session=session))

    with Session(host) as session, session.begin():
        scheduler.schedule(cluster.job("committed"), session=session)
    cluster.drain()
    scheduler.stop(graceful=True)

    assert journal.counts("start") == {"committed": 1}
    assert cluster.client.list_jobs() == []
