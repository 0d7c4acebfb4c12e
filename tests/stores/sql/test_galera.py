"""Three Galera nodes, of which one is behind the others."""

import contextlib
import threading

import pytest
import sqlalchemy as sa

from mistral_sched import create_scheduler, current_job
from mistral_sched.stores.sql import migrate
from mistral_sched.testing.conformance import jobs
from mistral_sched.testing.conformance.harness import HOUR, call, journal, note, run  # noqa: F401
from tests.support.databases import engine_for, notes, write_note
from tests.support.servers import connect
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.smoke, pytest.mark.xdist_group("galera")]


@pytest.fixture
def urls(galera):
    """One database, through each node."""
    with galera.database() as url:
        migrate.upgrade(url)
        with connect(url) as admin:
            notes.create(admin)
        galera.catch_up()
        yield [node.url_of(url) for node in galera.nodes]


@pytest.fixture
def make(urls):
    with contextlib.ExitStack() as stack:

        def make(url):
            scheduler = create_scheduler(url, store_timeout=60, engine_timeout=HOUR)
            stack.callback(scheduler.stop, graceful=True)
            scheduler.list_jobs()
            return scheduler

        yield make


@contextlib.contextmanager
def lagging(url):
    """The node applies nothing until the function that this gives has been called, and a moment."""
    with connect(url) as admin:
        admin.exec_driver_sql("FLUSH TABLES WITH READ LOCK")
        # Nothing shows that a reader is waiting. One that does not wait has answered by then.
        timer = threading.Timer(0.3, admin.exec_driver_sql, ["UNLOCK TABLES"])
        yield timer.start
        timer.join()


@pytest.mark.parametrize(
    "ask",
    [
        lambda client, job: client.get(job.id),
        lambda client, job: client.has_scheduled_jobs(key="k"),
        lambda client, job: client.list_jobs(),
        lambda client, job: client.cancel(job.id),
        lambda client, job: client.reschedule(job.id, 1),
    ],
)
def test_every_answer_reflects_every_earlier_commit(urls, make, ask):
    writer, reader = make(urls[0]), make(urls[1])
    with lagging(urls[1]) as resume:
        job = writer.schedule(note(after=HOUR, key="k"))
        resume()
        assert ask(reader, job)


@pytest.mark.parametrize("change", ["cancel", "reschedule"])
def test_a_session_on_a_node_that_is_behind_finds_the_job(urls, make, change):
    client = make(urls[0])
    with engine_for(urls[1]) as engine, engine.begin() as connection:
        client.schedule(note(after=HOUR), session=connection)  # the same cluster is accepted
    with engine_for(urls[1]) as engine, engine.connect() as connection, lagging(urls[1]) as resume:
        job = client.schedule(note(after=HOUR))
        resume()
        arguments = [job.id] if change == "cancel" else [job.id, 1]
        assert getattr(client, change)(*arguments, session=connection)
        connection.commit()


def test_a_job_completes_through_a_node_that_has_not_seen_its_capture(urls, make, journal):  # noqa: F811
    scheduler = make(urls[0])
    scheduler.start()
    with engine_for(urls[1]) as engine, lagging(urls[1]) as resume:

        def body():
            jobs.note(current_job().attempt)
            with engine.begin() as connection:
                connection.scalar(sa.select(1))
                resume()
                current_job().complete(connection)

        journal.action = body
        run(scheduler, call(jobs.act))

    assert journal.values == [1]


def test_a_renewal_does_not_abort_a_completion_on_another_node(urls, make, galera, journal):  # noqa: F811
    scheduler = make(urls[0])
    scheduler.start()

    def body():
        job = current_job()
        jobs.note(job.attempt)
        with engine_for(urls[1]) as engine, engine.begin() as connection:
            job.complete(connection)
            scheduler.store.renew([job._state.job])
            galera.catch_up()

    journal.action = body
    run(scheduler, call(jobs.act))

    assert journal.values == [1]


def test_a_job_whose_completion_is_aborted_runs_again(urls, make, galera, journal):  # noqa: F811
    scheduler, other = make(urls[0]), make(urls[2])
    scheduler.start()

    def body():
        job = current_job()
        with engine_for(urls[1]) as engine, engine.begin() as connection:
            write_note(connection, f"effect {job.attempt}")
            job.complete(connection)
            if job.attempt == 1:  # as a renewal that was under way already
                other.store.renew([job._state.job])
                galera.catch_up()

    journal.action = body
    run(scheduler, call(jobs.act))

    with connect(urls[1]) as connection:
        assert wait_until(lambda: connection.scalars(sa.select(notes.c.text)).all()) == ["effect 2"]
