import pytest
import sqlalchemy as sa

from tests.support.fixtures import cluster, journal, proxy  # noqa: F401
from tests.support.servers import connect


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
