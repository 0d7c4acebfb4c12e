import pytest

from tests.support.etcd import Etcd
from tests.support.fixtures import cluster, journal  # noqa: F401
from tests.support.servers import started


@pytest.fixture
def etcd():
    """A server that this test alone uses."""
    with started(Etcd(settings={"heartbeat-interval": 10, "election-timeout": 100})) as server:
        yield server
