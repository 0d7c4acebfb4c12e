"""A pool of processes that only run jobs, with no broker."""

from dataclasses import replace

import pytest


@pytest.mark.stores("sqlite", "postgresql", "etcd")
def test_a_pool_shares_a_queue_and_outlives_a_member(cluster, journal):
    cluster.options |= {"heartbeat_interval": 1, "engine_timeout": 4}
    service = cluster.start()
    pool = [cluster.start(queues="heavy:2") for _ in range(2)]
    names = [f"job-{n}" for n in range(6)]

    service.schedule_many(replace(cluster.job(name, gate="all"), queue="heavy") for name in names)
    journal.wait_for("start", count=4)
    assert {event.pid for event in journal.events("start")} == {engine.pid for engine in pool}

    pool[0].kill()
    journal.open_gate("all")
    cluster.drain()
    assert {(event.name, event.pid) for event in journal.events("end")} == {
        (name, pool[1].pid) for name in names
    }
