"""Limits and pauses hold when the jobs run in workers."""

from dataclasses import replace

import pytest

from mistral_sched import Limit
from tests.support.engines import NEVER, PATIENCE

pytestmark = [pytest.mark.slow, pytest.mark.stores("postgresql"), pytest.mark.usefixtures("broker")]


def test_limits_and_a_pause_hold_across_workers(cluster, journal):
    # A starved worker must not lose its slot. Polls stay on, to give a held job every chance.
    cluster.options |= {"engine_timeout": NEVER, "captured_job_timeout": NEVER}
    cluster.options |= {"queues": "default,mail"}
    engine, client = cluster.start(), cluster.client
    workers = [cluster.start(role="worker") for _ in range(2)]

    def schedule(name, count, gate=None, **controls):
        jobs = [replace(cluster.job(name, gate=gate), **controls) for _ in range(count)]
        return engine.schedule_many(jobs)

    def starts_after_free_jobs():
        """They go the same way, and later, so any job that was let through has been sent."""
        for stored in schedule("free", 4, run_after=0.5):
            client.wait(stored.id, PATIENCE)
        return [len(journal.events("start", name)) for name in ("slot", "rate", "mail")]

    schedule("mail", 1, gate="mail", queue="mail")
    journal.wait_for("start", "mail")
    cluster.scheduler().pause_queue("mail")
    journal.open_gate("mail")
    journal.wait_for("end", "mail")  # a running job finishes

    schedule("mail", 3, queue="mail")
    schedule("slot", 5, gate="slot", limit=Limit("slots", concurrent=2))
    schedule("rate", 5, limit=Limit("hourly", rate=3, per=NEVER))
    journal.wait_for("start", "slot", count=2)
    journal.wait_for("end", "rate", count=3)
    assert starts_after_free_jobs() == [2, 3, 1]

    journal.open_gate("slot")
    client.resume_queue("mail")
    journal.wait_for("end", "slot", count=5)
    journal.wait_for("end", "mail", count=4)
    assert starts_after_free_jobs() == [5, 3, 4]
    assert {start.pid for start in journal.events("start")} <= {worker.pid for worker in workers}
