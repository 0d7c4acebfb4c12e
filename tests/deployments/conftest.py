import pytest

from tests.support.galera import GaleraCluster
from tests.support.servers import started


@pytest.fixture(scope="session")
def galera():
    """Three nodes. A test may harm them inside `galera.database()`, which mends them."""
    with started(GaleraCluster()) as cluster:
        yield cluster
