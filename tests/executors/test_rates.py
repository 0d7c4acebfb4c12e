"""A rate counts from a function's real start, wherever that is."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from mistral_sched import Limit
from mistral_sched.executors.kubernetes.worker import PodWorker
from mistral_sched.records import LimitUsage
from tests.support.engines import NEVER
from tests.support.kubernetes import MockApi
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgresql")


def schedule_held_open(cluster):
    """The job goes on running, so only a report can tell the limit that it has started."""
    job = cluster.job("job", gate="job")
    return cluster.client.schedule(replace(job, limit=Limit("api", rate=5, per=NEVER)))


def wait_until_counted(cluster):
    def counted():
        return [
            (json.loads(row.starting), [count for _, count in json.loads(row.starts)])
            for row in cluster.client.store.read(LimitUsage)
        ]

    cluster.journal.wait_for("start", "job")
    wait_until(lambda: counted() == [({}, [1])], message=counted)
    cluster.journal.open_gate("job")
    cluster.drain()


@pytest.mark.parametrize("executor", ["process", "asyncio"])
def test_a_start_in_a_child_or_a_task_pool_is_counted(cluster, executor):
    cluster.start(executor=executor)
    schedule_held_open(cluster)
    wait_until_counted(cluster)


@pytest.mark.slow
def test_a_start_on_a_worker_is_counted(cluster, broker):
    cluster.start(), cluster.start(role="worker")
    schedule_held_open(cluster)
    wait_until_counted(cluster)


def test_a_start_in_a_pod_is_counted(cluster, tmp_path):
    with MockApi() as api, ThreadPoolExecutor(1) as pod:
        cluster.start(**api.options(tmp_path))
        stored = schedule_held_open(cluster)
        wait_until(lambda: api.pods)
        exit_code = pod.submit(PodWorker(cluster.scheduler(), None).run, stored.id, 1)
        try:
            wait_until_counted(cluster)
        finally:
            cluster.journal.open_gate("job")
    assert exit_code.result() == 0
