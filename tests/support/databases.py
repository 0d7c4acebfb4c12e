"""Fixtures for the SQL stores. Emptying a database costs far less than making one."""

import contextlib
import functools

import pytest
import sqlalchemy as sa

from mistral_sched.stores.sql import schema
from tests.support.galera import GaleraCluster, seeing_every_commit
from tests.support.servers import connect

# These rely on a row's lock, which holds on one node only. Across nodes, Galera lets the other
# writer through and aborts the lock's holder.
ON_ONE_GALERA_NODE = {"test_a_job_that_falls_due_awaits_the_fate_of_its_cancel"}

# Stands for the host's own data.
notes = sa.Table(
    "notes",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("text", sa.String(50)),
)


@pytest.fixture(scope="session")
def reused_url(new_lasting_url):
    """A function from a store's name to the URL of a database that tests take turns with."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def prepared(name):
            url = new_lasting_url(name)
            admin = stack.enter_context(connect(url))
            notes.create(admin)
            return url, admin

        def emptied(name):
            url, admin = prepared(name)
            with seeing_every_commit(admin):
                for table in (notes, *schema.metadata.sorted_tables):
                    admin.execute(table.delete())
            return url

        yield emptied


@pytest.fixture
def url(request, store_name, reused_url, shared_server):
    url = reused_url(store_name)
    if store_name == "mysql" and request.node.originalname in ON_ONE_GALERA_NODE:
        server = shared_server(store_name)
        if isinstance(server, GaleraCluster):
            return server.nodes[0].url_of(url)
    return url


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
    with engine.connect() as connection, seeing_every_commit(connection):
        return sorted(connection.scalars(sa.select(notes.c.text)))
