from tests.faults.conftest import host, sql  # noqa: F401
from tests.support.fixtures import cluster, journal, proxy  # noqa: F401
