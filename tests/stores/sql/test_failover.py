"""A PostgreSQL whose standby takes over."""

import pytest
import sqlalchemy as sa

from mistral_sched import StoreUnavailable, create_scheduler
from mistral_sched.stores.sql import migrate
from tests.support.engines import NEVER, Cluster
from tests.support.servers import connect, started
from tests.support.standby import ReplicatedPostgreSQL
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

ENGINE_LOCKS = (
    "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ExclusiveLock'"
)


@pytest.fixture
def servers():
    with started(ReplicatedPostgreSQL()) as servers:
        migrate.upgrade(servers.url)
        yield servers


def from_a_host(url, **options):
    url = sa.make_url(url).set(drivername="postgresql+psycopg2")
    return create_scheduler(sa.create_engine(url, connect_args={"connect_timeout": 2}), **options)


@pytest.mark.parametrize("made", ["from a URL", "on psycopg 3", "from a host's engine"])
def test_work_resumes_when_the_primary_is_frozen_and_replaced(servers, tmp_path, made):
    url = servers.url.replace("://", "+psycopg://") if made == "on psycopg 3" else servers.url
    how = {"factory": from_a_host} if made == "from a host's engine" else {}
    with Cluster(url, tmp_path) as cluster:
        cluster.options |= {"store_timeout": 2, "fixed_delay": NEVER}
        engine = cluster.start(**how)
        job = engine.schedule(cluster.job("before", run_after=NEVER))

        servers.primary.freeze()
        servers.promote()

        client = cluster.scheduler()
        assert client.reschedule(job.id, 0)
        cluster.journal.wait_for("end", "before")
        # Its idle session on the frozen server would never have told it that the lock is gone.
        with connect(servers.primary.url) as admin:
            wait_until(lambda: admin.exec_driver_sql(ENGINE_LOCKS).scalar(), 30)
        servers.standby.thaw()


@pytest.mark.smoke
def test_a_standby_fails_the_check_for_writes(servers, tmp_path):
    with Cluster(servers.standby.url, tmp_path) as cluster:
        assert cluster.client.list_jobs() == []
        with pytest.raises(StoreUnavailable, match="read-only"):
            cluster.client.store.check(writable=True)
