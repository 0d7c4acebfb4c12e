"""Fixtures for tests with engine processes. A directory's conftest imports those it needs."""

import pytest

from tests.support.engines import Cluster
from tests.support.proxy import Proxy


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
