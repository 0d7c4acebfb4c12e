"""Fixtures for the SQL stores. Emptying a database costs far less than making one."""

import contextlib
import functools

import pytest
import sqlalchemy as sa

from mistral_sched.stores.sql import migrate, schema
from tests.support.servers import connect, fresh_database

# Stands for the host's own data.
notes = sa.Table("notes", sa.MetaData(), sa.Column("text", sa.String(50)))


@pytest.fixture(scope="session")
def reused_url(shared_server_url, tmp_path_factory):
    """A function from a store's name to the URL of a database that tests take turns with."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def prepared(name):
            if name == "sqlite":
                url = f"sqlite:///{tmp_path_factory.mktemp('store') / 'jobs.db'}"
            else:
                url = stack.enter_context(fresh_database(shared_server_url(name)))
            migrate.upgrade(url)
            admin = stack.enter_context(connect(url))
            notes.create(admin)
            return url, admin

        def emptied(name):
            url, admin = prepared(name)
            for table in (notes, *schema.metadata.sorted_tables):
                admin.execute(table.delete())
            return url

        yield emptied


@pytest.fixture
def url(store_name, reused_url):
    return reused_url(store_name)


@pytest.fixture(params=["default", "legacy"])
def scheduler_type(request):
    return request.param


@pytest.fixture
def host_engine(url):
    """The host application's own Engine."""
    with engine_for(url) as engine:
        yield engine


@contextlib.contextmanager
def engine_for(url, **options):
    engine = sa.create_engine(url.replace("postgresql://", "postgresql+psycopg2://"), **options)
    try:
        yield engine
    finally:
        engine.dispose()


def write_note(session, text):
    session.execute(notes.insert().values(text=text))


def read_notes(engine):
    with engine.connect() as connection:
        return sorted(connection.scalars(sa.select(notes.c.text)))
