"""A pytest plug-in that runs Mistral's own engine tests, unchanged, on our scheduler."""

import collections
import os
import socket
import threading
from unittest import mock

import mistral.tests.unit  # chooses oslo.service's backend, so it comes first
import pytest

# isort: split
import mistral.db.v2.api  # noqa: F401 - settles an import cycle
import requests
import sqlalchemy as sa
from mistral.db.v2.sqlalchemy import models
from mistral.scheduler import base
from oslo_config import cfg

from mistral_sched import Scheduler
from mistral_sched.integrations.mistral.launcher import allow_plug_in
from mistral_sched.integrations.mistral.scheduler import MistralScheduler
from mistral_sched.stores.sql import migrate, schema
from tests.support.servers import PostgreSQL, connect, fresh_database


def pytest_addoption(parser):
    parser.addoption("--scheduler-type", default="mistral_sched", help="any other must fail")


@pytest.fixture(scope="session")
def server_url():
    if given := os.environ.get("MISTRAL_SCHED_TEST_POSTGRESQL"):
        yield given
    else:
        with PostgreSQL() as server:
            yield server.url


@pytest.fixture(scope="session")
def database(server_url, pytestconfig):
    """One for each process. Mistral's tests create its tables themselves."""
    with fresh_database(server_url) as url, connect(url) as connection:
        migrate.upgrade(url)
        allow_plug_in()
        cfg.CONF.set_override("scheduler_type", pytestconfig.option.scheduler_type)
        cfg.CONF.set_override(
            "connection", connection.engine.url.render_as_string(False), "database"
        )
        yield connection


@pytest.fixture(autouse=True, scope="session")
def _oldest_first():
    """The tests take `executions[1]` for the second one made. Only SQLite, their home, obliges."""
    executions = (models.ActionExecution, models.TaskExecution, models.WorkflowExecution)
    for model in executions:
        add_column = sa.DDL("ALTER TABLE %(table)s ADD COLUMN made bigserial")
        sa.event.listen(model.__table__, "after_create", add_column)

    @sa.event.listens_for(sa.orm.Session, "do_orm_execute")
    def order(query):
        if query.is_relationship_load and query.bind_mapper.class_ in executions:
            query.statement = query.statement.order_by(sa.text("made"))


@pytest.fixture(autouse=True)
def _tidy(database):
    yield
    database.execute(schema.jobs.delete())  # as Mistral empties its own tables
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.cancel()  # each of its engines leaves one, which delays the exit by 5 minutes


@pytest.fixture(autouse=True, scope="session")
def _offline():
    """Some tests call made-up hosts and expect to fail. None may reach a host, or a broker."""
    from oslo_messaging import transport

    def resolve(host, *args, real=socket.getaddrinfo, **kwargs):
        if host not in ("127.0.0.1", "localhost"):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real(host, *args, **kwargs)

    cfg.CONF.register_opts(transport._transport_opts)
    cfg.CONF.set_override("transport_url", "fake:/")
    refuse = mock.patch.object(
        requests.adapters.HTTPAdapter, "send", side_effect=requests.ConnectionError("offline")
    )
    with refuse, mock.patch("socket.getaddrinfo", resolve):
        yield


@pytest.fixture(autouse=True)
def _ours_is_in_use(database, record_property):
    """Fails each test that used another scheduler. A run in which none used ours fails too."""
    with _spy("start") as start, _spy("schedule_many") as schedule:
        yield
    record_property("starts", start.call_count)
    record_property("jobs", schedule.call_count)
    assert base._SCHEDULER_IMPL in (None, MistralScheduler), "our scheduler was not the one in use"


def _spy(name):
    return mock.patch.object(Scheduler, name, autospec=True, side_effect=getattr(Scheduler, name))


_seen = collections.Counter()


def pytest_runtest_logreport(report):
    if report.when == "teardown":
        _seen.update(dict(report.user_properties))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(
        f"mistral_sched was started {_seen['starts']} times and given {_seen['jobs']} jobs"
    )


def pytest_sessionfinish(session):
    if not _seen["starts"] and not hasattr(session.config, "workerinput"):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
