"""What an Engine has beyond its URL reaches the scheduler's own connections, or is refused."""

import asyncio
import functools
import ssl

import pytest
import sqlalchemy as sa
from oslo_db.sqlalchemy import engines as oslo_engines
from sqlalchemy.ext.asyncio import create_async_engine

from mistral_sched import (
    ConfigError,
    SchedulerError,
    SchedulerJob,
    create_scheduler,
    current_job,
)
from mistral_sched.aio import create_async_scheduler
from mistral_sched.config.settings import load_settings
from mistral_sched.stores import store_class
from mistral_sched.stores.sql import engines
from tests.support.engines import PATIENCE

on_postgresql = pytest.mark.stores("postgresql")
IN_TENANT = "-c search_path=tenant"


def successor():
    pass


def follow():
    current_job().scheduler.schedule(SchedulerJob(3600, func_name=successor))


def async_engine(url, driver, **options):
    url = sa.make_url(url)
    url = url.set(drivername=f"{url.get_backend_name()}+{driver}")
    return create_async_engine(url, poolclass=sa.NullPool, **options)


def schedule_in_a_session_and_without(connection, engine):
    async def main():
        scheduler = create_async_scheduler(connection)
        try:
            await scheduler.schedule(SchedulerJob(func_name=successor))
            async with engine.begin() as session:
                await scheduler.schedule(SchedulerJob(func_name=successor), session=session)
        finally:
            await scheduler.stop()

    asyncio.run(main())


@pytest.fixture
def in_tenant(url, sql):
    """Makes a second store in the schema `tenant`. Gives a function that counts its jobs."""
    sql.exec_driver_sql("CREATE SCHEMA tenant")
    store_class(url).migrations(url, load_settings(schema="tenant")).upgrade()
    return lambda: sql.exec_driver_sql("SELECT count(*) FROM tenant.scheduled_jobs").scalar()


@on_postgresql
@pytest.mark.parametrize(
    ("driver", "arguments"),
    [
        ("asyncpg", {"server_settings": {"search_path": "tenant, public"}, "command_timeout": 9}),
        ("psycopg_async", {"options": IN_TENANT, "prepare_threshold": None}),
    ],
)
def test_an_async_engines_search_path_is_carried_over(url, in_tenant, driver, arguments):
    engine = async_engine(url, driver, connect_args=arguments)
    schedule_in_a_session_and_without(engine, engine)
    assert in_tenant() == 2


def set_options(_dialect, _record, _args, params):
    params["options"] = IN_TENANT


def set_path(connection, _record, _proxy=None):
    connection.cursor().execute("SET search_path = tenant")
    connection.commit()


def connect(url):
    import psycopg2

    return psycopg2.connect(url, options=IN_TENANT)


@on_postgresql
@pytest.mark.slow
@pytest.mark.parametrize("how", ["connect_args", "creator", "do_connect", "connect", "checkout"])
def test_a_child_connects_as_the_engine_does(url, in_tenant, how):
    given = {"connect_args": {"options": IN_TENANT}, "creator": functools.partial(connect, url)}
    options = {how: given[how]} if how in given else {}
    named = sa.make_url(url).set(drivername="postgresql+psycopg2")
    engine = sa.create_engine(named, poolclass=sa.NullPool, **options)
    if not options:
        sa.event.listen(engine, how, set_options if how == "do_connect" else set_path)

    with create_scheduler(engine, executor="process") as scheduler:
        scheduler.wait(scheduler.schedule(SchedulerJob(func_name=follow)).id, PATIENCE)

    assert in_tenant() == 1


def test_the_listeners_of_oslo_db_need_not_reach_a_child(url):
    engine = oslo_engines.create_engine(url, mysql_sql_mode="TRADITIONAL")
    try:
        assert list(engines.Extras.of(engine).hooks()) == []
        engines.for_child(engine)  # on MySQL there are connect_args, which must pickle
    finally:
        engine.dispose()


@on_postgresql
def test_what_cannot_reach_a_child_is_refused_by_name(url):
    engine = sa.create_engine("postgresql+psycopg2://", creator=lambda: connect(url))
    with pytest.raises(ConfigError, match="creator"):
        create_scheduler(engine, executor="process").start()


@pytest.mark.parametrize(
    ("options", "event", "name"),
    [
        ({"connect_args": {"ssl": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}}, None, "'ssl'"),
        ({"connect_args": {"dsn": "postgresql://:s3cret@"}}, None, "'dsn'"),
        ({"connect_args": {"password": lambda: "s3cret"}}, None, "'password'"),
        ({"creator": lambda: None}, None, "creator"),
        ({}, "do_connect", "do_connect listener set_options"),
        ({}, "connect", "connect listener set_path"),
    ],
)
def test_what_needs_an_event_loop_is_refused_by_name(options, event, name):
    engine = async_engine("postgresql://me:s3cret@127.0.0.1:1/unused", "asyncpg", **options)
    if event:
        sa.event.listen(engine.sync_engine, event, set_path if event == "connect" else set_options)

    with pytest.raises(ConfigError, match=name) as refusal:
        create_async_scheduler(engine)
    assert "s3cret" not in str(refusal.value)


@on_postgresql
def test_opentelemetry_s_pool_metrics_are_no_reason_to_refuse(url):
    def count(*_):
        pass

    count.__module__ = "opentelemetry.instrumentation.sqlalchemy.engine"
    engine = async_engine(url, "asyncpg")
    for event in ("connect", "checkout"):
        sa.event.listen(engine.sync_engine, event, count)

    schedule_in_a_session_and_without(engine, engine)


def test_a_listener_that_sqlalchemy_has_wrapped_is_refused_too():
    engine = async_engine("postgresql://127.0.0.1:1/unused", "asyncpg")
    sa.event.listen(engine.sync_engine, "do_connect", lambda **_: None, named=True)
    with pytest.raises(ConfigError, match="do_connect"):
        create_async_scheduler(engine)


@on_postgresql
def test_a_schema_translate_map_moves_no_job(url, in_tenant):
    options = {"schema_translate_map": {None: "tenant"}}
    engine = async_engine(url, "asyncpg", execution_options=options)
    schedule_in_a_session_and_without(engine, engine)
    assert in_tenant() == 0


@pytest.mark.slow
@pytest.mark.stores("postgresql", "mysql")
def test_each_way_to_give_a_ca_works_and_is_checked(store_name, tls, monkeypatch):
    url, right, wrong = tls

    def ways(ca):
        context = {"ssl": ssl.create_default_context(cafile=ca)}
        if store_name == "mysql":
            yield (engine := async_engine(url, "aiomysql", connect_args=context)), engine
            yield f"{url}?ssl_ca={ca}", engine
            return
        own = f"{url}?sslmode=verify-full&sslrootcert={ca}"
        yield own, async_engine(url, "asyncpg", connect_args=context)
        libpqs = {"sslmode": "verify-full", "sslrootcert": ca}
        yield (engine := async_engine(url, "psycopg_async", connect_args=libpqs)), engine
        monkeypatch.setenv("PGSSLROOTCERT", ca)
        yield (engine := async_engine(url, "asyncpg", connect_args={"ssl": "verify-full"})), engine
        yield (engine := async_engine(f"{url}?ssl=verify_full", "asyncpg")), engine
        monkeypatch.delenv("PGSSLROOTCERT")
        monkeypatch.setenv("SSL_CERT_FILE", ca)
        yield (engine := async_engine(url, "asyncpg", connect_args={"ssl": True})), engine

    for connection, engine in ways(right):
        schedule_in_a_session_and_without(connection, engine)
    for connection, engine in ways(wrong):
        with pytest.raises(SchedulerError, match="certificate verify failed"):
            schedule_in_a_session_and_without(connection, engine)
