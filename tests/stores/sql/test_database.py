"""The ways to name a SQL store: the host's Engine, and each driver."""

import pytest
import sqlalchemy as sa

from mistral_sched import SchedulerError, current_job
from mistral_sched.config.settings import load_settings
from mistral_sched.records import PausedQueue
from mistral_sched.stores import open_store
from mistral_sched.stores.base import Changes
from mistral_sched.testing.conformance import jobs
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
from tests.support.databases import engine_for, read_notes, write_note


def test_the_hosts_engine_lends_its_settings_and_keeps_its_pool(url, make, journal):
    with engine_for(url, pool_size=1, max_overflow=0, pool_timeout=1) as engine:
        connects = []
        with engine.connect() as connection:  # the pool's only one
            sa.event.listen(engine, "connect", lambda *_: connects.append(1))
            with make(engine) as scheduler:
                run(scheduler, note("ran"))
            write_note(connection, "rolled back")
            connection.rollback()
        opened = len(connects)

        assert read_notes(engine) == []
        assert len(connects) == opened > 0
    assert journal.values == ["ran"]


@pytest.mark.stores("postgresql")
@pytest.mark.parametrize("driver", ["psycopg2", "psycopg"])
def test_each_postgresql_driver(url, driver, make, journal):
    pytest.importorskip(driver)
    url = sa.make_url(url).set(drivername=f"postgresql+{driver}").render_as_string(False)
    scheduler = started(make(url))
    with engine_for(url) as engine:

        def body():
            with engine.begin() as connection:
                write_note(connection, "effect")
                current_job().complete(connection)

        journal.action = body
        with engine.begin() as connection:
            stored = scheduler.schedule_many([call(jobs.act), note("é\0%s")], session=connection)
        finish(scheduler, *stored)
        assert (read_notes(engine), journal.values) == (["effect"], ["é\0%s"])

    failed = run_to_failure(scheduler, call(jobs.fail))
    waiting = scheduler.schedule(note(after=HOUR, key="é😀"))
    assert ids(scheduler.list_jobs()) == [failed.id, waiting.id]
    assert scheduler.has_scheduled_jobs(key="é😀", processing=False)

    journal.gate.set()
    assert scheduler.retry(failed.id)
    finish(scheduler, failed)


@pytest.mark.stores("sqlite")
def test_a_failed_transaction_frees_its_locks_while_its_error_lives(url):
    store = open_store(url, load_settings(store_timeout=1))

    def insert_twice(conn):
        with conn.transaction():
            conn.send("INSERT INTO scheduler_queues VALUES ('q', ?)", [("a",), ("b",)])

    with pytest.raises(SchedulerError) as kept:
        store._db.for_engine(insert_twice)
    store.decide(["q"], lambda _: Changes(put=[PausedQueue("q", "c")]))
    assert store.read(PausedQueue) == [("q", "c")]
    assert "UNIQUE" in str(kept.value)
    store.close()
