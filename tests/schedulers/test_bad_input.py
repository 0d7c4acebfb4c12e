"""Bad input is refused at once, by name, and leaves no trace."""

import functools
import math
import socket
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from mistral_sched import ConfigError, InvalidJob, StoreUnavailable, create_scheduler
from mistral_sched.testing.conformance import jobs
from mistral_sched.testing.conformance.harness import ids, note
from tests.support.bad_jobs import ALLOWED_MODULES, BAD_JOBS, DAY, MAX_SIZE, nested
from tests.support.databases import (
    host_engine,
    read_notes,
    reused_url,
    scheduler_type,
    url,
    write_note,
)

__all__ = ["host_engine", "reused_url", "scheduler_type", "url"]

PASSWORD = "hunter2-s3cret"


def strict_client(url, **options):
    return create_scheduler(url, allowed_modules=ALLOWED_MODULES, max_job_size=MAX_SIZE, **options)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Shared, since nothing is ever stored through it."""
    path = tmp_path_factory.mktemp("refusals") / "jobs.db"
    client = strict_client(f"sqlite:///{path}", context=jobs.RequestContext())
    yield client
    client.stop()


@pytest.mark.parametrize("case", BAD_JOBS)
def test_a_bad_job_is_refused_with_its_cause(client, case):
    job, cause = BAD_JOBS[case]
    with pytest.raises(InvalidJob, match=cause) as raised:
        client.schedule(job)

    assert len(str(raised.value)) < 400
    assert client.list_jobs() == []


def test_a_surrogate_pair_that_json_would_join_is_refused(tmp_path):
    client = create_scheduler(f"sqlite:///{tmp_path / 'jobs.db'}")
    with pytest.raises(InvalidJob, match=r"'value'.*surrogate"):
        client.schedule(note(chr(0xD83D) + chr(0xDE00)))


def test_bad_jobs_leave_the_callers_transaction_usable(url, host_engine, scheduler_type):
    client = strict_client(url, scheduler_type=scheduler_type)
    with orm.Session(host_engine) as session, session.begin():
        write_note(session, "before")
        for job, cause in BAD_JOBS.values():
            with pytest.raises(InvalidJob, match=cause):
                client.schedule_many([note("companion"), job], session=session)
        at_the_limits = client.schedule(
            note(nested(100), key="😀" * 250, after=timedelta(days=36525)), session=session
        )
        write_note(session, "after")

    assert read_notes(host_engine) == ["after", "before"]
    assert ids(client.list_jobs()) == [at_the_limits.id]
    client.stop()


@pytest.mark.parametrize(
    ("saved", "cause"),
    [({"token": PASSWORD, "since": DAY}, "context.*date"), (PASSWORD * 500, "max_job_size")],
    ids=["not JSON", "too large with the arguments"],
)
def test_a_bad_context_is_refused_without_being_shown(client, saved, cause):
    with jobs.RequestContext().restore(saved), pytest.raises(InvalidJob, match=cause) as raised:
        client.schedule(note("x" * (MAX_SIZE // 2)))

    assert PASSWORD not in str(raised.value)
    assert client.list_jobs() == []


@pytest.mark.parametrize(
    ("method", "arguments", "cause"),
    [
        ("has_scheduled_jobs", {"kee": "k"}, "only key="),
        ("has_scheduled_jobs", {"processing": "no"}, "processing=<bool>"),
        ("has_scheduled_jobs", {"key": 1}, "key.*int"),
        ("list_jobs", {"state": "done"}, "state.*'done'"),
        ("list_jobs", {"key": "a\0"}, "key.*NUL"),
        ("list_jobs", {"limit": 0}, "limit"),
        ("list_jobs", {"limit": 10**30}, "limit"),
        ("list_jobs", {"limit": "5"}, "limit"),
        ("get", {"id": 1}, "id is a string"),
        ("wait", {"id": None}, "id is a string"),
        ("retry", {"id": note()}, "id is a string"),
    ],
)
def test_a_bad_question_is_refused(client, method, arguments, cause):
    with pytest.raises(InvalidJob, match=cause):
        getattr(client, method)(**arguments)


@pytest.mark.stores("postgresql")
def test_a_session_that_cannot_hold_the_job_is_refused(client, host_engine):
    with pytest.raises(ConfigError, match="Session or Connection, not Engine"):
        client.schedule(note(), session=host_engine)
    with host_engine.connect() as elsewhere, pytest.raises(ConfigError, match="one database"):
        client.schedule(note(), session=elsewhere)

    assert client.list_jobs() == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"in_memory_worker": 1}, "in_memory_worker.*did you mean in_memory_workers"),
        ({"scheduler_type": "fast"}, "scheduler_type"),
        ({"batch_size": 0}, "batch_size"),
        ({"fixed_delay": math.nan}, "fixed_delay"),
        ({"heartbeat_interval": 20, "engine_timeout": 10}, "heartbeat_interval.*engine_timeout"),
        ({"session_provider": "session"}, "session_provider"),
        ({"context": {}}, "context.*save"),
    ],
)
def test_a_bad_option_is_refused_before_the_store_is_made(tmp_path, options, cause):
    with pytest.raises(ConfigError, match=cause):
        create_scheduler(f"sqlite:///{tmp_path / 'jobs.db'}", **options)

    assert list(tmp_path.iterdir()) == []


def shown(error):
    return "".join(traceback.format_exception(error))


@pytest.fixture
def closed_port():
    """A loopback port that is ours, and that refuses connections until it listens."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield sock


def address(sock):
    return "{}:{}".format(*sock.getsockname())


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("", "no database is named"),
        ("jobs.db", "not a URL"),
        ("sqlite://", "in-memory"),
        ("sqlite:///:memory:", "in-memory"),
        ("oracle://me:{password}@{address}/db", "no store is called 'oracle'"),
        ("postgresql+pg8000://me:{password}@{address}/db", "pg8000.*not supported"),
        ("postgresql://me:x@{password}@{address}/db", "%40"),
        ("postgresql://me:{password}@{address}x/db", "not a valid URL"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(closed_port, template, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        create_scheduler(template.format(password=PASSWORD, address=address(closed_port)))

    assert PASSWORD not in shown(raised.value)


def assert_unavailable(action, sock):
    with pytest.raises(StoreUnavailable, match=address(sock)) as raised:
        action()
    assert PASSWORD not in shown(raised.value)


SCHEMES = ["postgresql+psycopg2", "postgresql+psycopg", "mysql+pymysql"]


@pytest.mark.parametrize(
    ("scheme", "scheduler_type"),
    [*((scheme, "default") for scheme in SCHEMES), (SCHEMES[0], "legacy")],
)
def test_a_closed_port_makes_every_call_unavailable(closed_port, scheme, scheduler_type, caplog):
    caplog.set_level("DEBUG", "mistral_sched")
    client = create_scheduler(
        f"{scheme}://me:{PASSWORD}@{address(closed_port)}/db", scheduler_type=scheduler_type
    )
    by_id = [functools.partial(method, "id") for method in (client.get, client.wait, client.retry)]
    schedule = functools.partial(client.schedule, note())
    for action in (client.start, schedule, client.has_scheduled_jobs, client.list_jobs, *by_id):
        assert_unavailable(action, closed_port)
    client.stop(graceful=True)

    assert PASSWORD not in caplog.text


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("given_as", [str, sa.create_engine], ids=["URL", "Engine"])
def test_a_server_that_never_answers_is_given_up_on(closed_port, scheme, given_as):
    closed_port.listen()
    connection = given_as(f"{scheme}://me:{PASSWORD}@{address(closed_port)}/db")
    with ThreadPoolExecutor(1) as thread, closed_port:  # closing it frees a driver that hangs
        starting = thread.submit(create_scheduler(connection, store_timeout=0.2).start)
        assert_unavailable(lambda: starting.result(20), closed_port)


@pytest.mark.parametrize("name", ["absent/jobs.db", "text.db"])
def test_an_unusable_sqlite_file_is_named(tmp_path, name):
    (tmp_path / "text.db").write_text("not a database " * 100)
    with pytest.raises(ConfigError, match=name):
        create_scheduler(f"sqlite:///{tmp_path / name}")
