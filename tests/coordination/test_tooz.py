"""Coordination through tooz, on Redis and on etcd, with the jobs in SQLite."""

import time

import pytest
from tooz import coordination

from mistral_sched import ConfigError, create_scheduler
from mistral_sched.coordination.tooz import GRACE, GROUP
from tests.support.engines import NEVER, NO_RESCUE
from tests.support.etcd import Etcd
from tests.support.redis import Redis
from tests.support.servers import started
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite")


@pytest.fixture(params=["redis", "etcd"])
def backend(request):
    with started(Redis() if request.param == "redis" else Etcd()) as server:
        scheme = "redis" if request.param == "redis" else "etcd3+http"
        server.backend_url = f"{scheme}://127.0.0.1:{server.port}"
        yield server


def wait_for_group(backend, size):
    driver = coordination.get_coordinator(backend.backend_url, b"test")
    driver.start()
    try:
        wait_until(lambda: GROUP in driver.get_groups().get(), 60)
        wait_until(lambda: len(driver.get_members(GROUP).get()) == size, 60)
    finally:
        driver.stop()


@pytest.mark.slow
def test_an_outage_evicts_nobody_and_then_the_group_alone_reveals_a_crash(
    backend, cluster, journal
):
    cluster.options |= NO_RESCUE | {"backend_url": backend.backend_url, "heartbeat_interval": 1}
    first = cluster.start()
    held = cluster.hold(first, "held")
    owner = cluster.client.get(held.id).owner
    second = cluster.start()
    wait_for_group(backend, 2)

    backend.kill()
    second.wait_for_log("cannot use backend_url")
    cluster.client.wait(second.schedule(cluster.job("meanwhile")).id, 60)
    backend.start()  # Redis has forgotten the group
    wait_for_group(backend, 2)
    time.sleep(GRACE + 1)  # nothing signals that no verdict was reached
    assert cluster.client.get(held.id).owner == owner

    first.kill()
    journal.wait_for("start", "held", count=2)
    second.terminate()
    journal.open_gate("held")
    assert second.wait() == 0
    wait_for_group(backend, 0)


@pytest.mark.parametrize("rescue", ["captured_job_timeout", "engine_timeout"])
@pytest.mark.slow
def test_with_the_backend_down_engines_start_and_recover_jobs(cluster, journal, rescue):
    never = {"captured_job_timeout": NEVER, "engine_timeout": NEVER}
    del never[rescue]
    with started(Redis()) as redis:
        redis.kill()
        cluster.options |= never | {"backend_url": f"redis://:s3cret@127.0.0.1:{redis.port}"}
        first = cluster.start()
        cluster.hold(first, "held")
        second = cluster.start()

        first.kill()

        journal.wait_for("start", "held", count=2)
        second.wait_for_log("cannot use backend_url")
        assert "s3cret" not in second.log()


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"coordinator": "tooz"}, r"needs \[coordination\] backend_url"),
        ({"backend_url": "reddis://:s3cret@127.0.0.1"}, "the backends of tooz are .*redis"),
        ({"backend_url": "redis://:s3cret/@127.0.0.1"}, "escape any password"),
        ({"backend_url": "redis://:s3cret@127.0.0.1?timeout=soon"}, "check its options"),
    ],
)
def test_a_bad_backend_url_is_explained_without_its_password(url, options, remedy):
    with pytest.raises(ConfigError, match=remedy) as raised:
        create_scheduler(url, **options).start()
    assert "s3cret" not in str(raised.value)


def test_a_host_that_uses_tooz_may_keep_the_scheduler_out_of_it(url):
    with create_scheduler(url, backend_url="not even a URL", coordinator="store") as scheduler:
        assert [node.coordinator for node in scheduler.store.nodes()] == ["session-lock"]
