"""Fixtures for tests with engine processes."""

import pytest
import sqlalchemy as sa

from tests.support.engines import Cluster
from tests.support.etcd import Etcd
from tests.support.galera import GaleraCluster
from tests.support.proxy import Proxy
from tests.support.servers import connect, started


@pytest.fixture
def cluster(url, tmp_path):
    with Cluster(url, tmp_path) as cluster:
        yield cluster
        print(cluster.report())  # pytest shows it if the test failed


@pytest.fixture
def journal(cluster):
    return cluster.journal


@pytest.fixture
def proxy(url):
    with Proxy(url) as proxy:
        yield proxy


@pytest.fixture
def sql(url):
    """A connection in autocommit mode."""
    with connect(url) as connection:
        yield connection


@pytest.fixture
def host(sql):
    """The application's own SQLAlchemy engine, with two connections and a table of `effects`."""
    sql.exec_driver_sql("CREATE TABLE effects (attempt INTEGER)")
    engine = sa.create_engine(sql.engine.url, pool_size=2, max_overflow=0)
    yield engine
    engine.dispose()


@pytest.fixture
def etcd():
    """A server that this test alone uses."""
    with started(Etcd(settings={"heartbeat-interval": 10, "election-timeout": 100})) as server:
        yield server


@pytest.fixture(scope="session")
def galera():
    """Three nodes. A test may harm them inside `galera.database()`, which mends them."""
    with started(GaleraCluster()) as cluster:
        yield cluster
