"""Engines and workers over RabbitMQ, with nothing going wrong."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import uuid
from decimal import Decimal
from operator import itemgetter, methodcaller

import pytest

from mistral_sched import JobFailed, Retry, SchedulerJob
from mistral_sched.testing.conformance import jobs as kit
from tests.executors import jobs
from tests.support.engines import NEVER, NO_RESCUE, PATIENCE
from tests.support.jobs import EVERY_GATE
from tests.support.servers import _free_port
from tests.support.waiting import wait_until
from tests.workflows.jobs import see_through_each_wait

pytestmark = [pytest.mark.slow, pytest.mark.stores("postgresql")]


@pytest.fixture(autouse=True)
def no_rescue(cluster, broker):
    cluster.options |= {**NO_RESCUE, "resend_after": NEVER}


def controlled(job, **controls):
    return dataclasses.replace(job, **controls)


@pytest.mark.stores("sqlite", "postgresql", "mysql", "etcd")
@pytest.mark.smoke
def test_jobs_run_once_on_a_worker_and_never_early(cluster, journal):
    engine, worker = cluster.start(), cluster.start(role="worker")
    stored = engine.schedule_many(cluster.job(f"j{n}", run_after=n / 400) for n in range(200))
    cluster.drain()
    starts = {event.name: event for event in journal.events("start")}
    assert journal.counts("start") == {job.key: 1 for job in stored}
    assert {(event.pid, event.attempt) for event in starts.values()} == {(worker.pid, 1)}
    assert all(starts[job.key].time >= job.run_at.timestamp() - 1e-6 for job in stored)


def test_a_message_is_sent_when_due_and_holds_only_an_id(cluster, broker, journal):
    engine = cluster.start()
    engine.schedule(cluster.job("later", run_after=NEVER))
    due = engine.schedule(cluster.job("due"))

    message = wait_until(lambda: broker.use(methodcaller("basic_get", broker.queue, no_ack=True)))

    assert json.loads(message.body) == {"job": due.id}
    assert not message.headers
    assert broker.depth() == 0
    assert cluster.client.get(due.id).state == "waiting"


def test_identical_workers_each_take_only_what_they_can_start(cluster, broker, journal):
    workers = [cluster.start(role="worker", in_memory_workers=2) for _ in range(3)]
    wait_until(lambda: broker.consumers() == 3)
    cluster.start().schedule_many(cluster.job(f"j{n}", gate="held") for n in range(10))

    journal.wait_for("start", count=6)
    wait_until(lambda: broker.state()[1:] == (4, 0), message=broker.state)

    pids = sorted(event.pid for event in journal.events("start"))
    assert pids == sorted(2 * [worker.pid for worker in workers])
    journal.open_gate("held")
    cluster.drain()


def test_a_job_that_was_sent_can_be_cancelled_or_moved(cluster, broker, journal):
    engine = cluster.start()
    cancelled, moved, kept = engine.schedule_many(map(cluster.job, ("cancelled", "moved", "kept")))
    wait_until(lambda: broker.depth() == 3)
    assert cluster.client.cancel(cancelled.id)
    assert cluster.client.reschedule(moved.id, run_after=NEVER)

    cluster.start(role="worker")
    cluster.client.wait(kept.id, PATIENCE)

    assert journal.counts("start") == {"kept": 1}


@pytest.mark.stores("postgresql", "mysql")
def test_hints_alone_carry_a_clients_job_a_retry_and_a_serial_key(cluster, journal):
    """On MariaDB they go through the broker."""
    cluster.options |= {"heartbeat_interval": NEVER / 2, "session_locks": False}
    cluster.start(), cluster.start(role="worker")
    client = cluster.scheduler()
    for name in ("first", "second"):  # the first may be found by a start-up's poll
        client.wait(client.schedule(cluster.job(name)).id, PATIENCE)

    client.schedule(controlled(cluster.job("retried", jobs.fail_once), retry=Retry(2, delay=0.05)))
    client.schedule_many(
        controlled(cluster.job(f"s{n}", seconds=0.02), key="turn", serial=True) for n in range(3)
    )
    cluster.drain()

    assert [attempt for _, attempt in journal.runs("retried")] == [1, 2]
    serial = [e for kind in ("start", "end") for e in journal.events(kind) if len(e.name) == 2]
    order = [event.name for event in sorted(serial, key=lambda event: event.time)]
    assert order == ["s0", "s0", "s1", "s1", "s2", "s2"]


def test_a_running_job_is_stopped_by_a_cancel_or_its_timeout(cluster, journal):
    engine, _ = cluster.start(), cluster.start(role="worker")
    running = cluster.hold(engine, "cancelled", obedient=True)
    slow = engine.schedule(controlled(cluster.job("slow", gate="no", obedient=True), timeout=0.2))

    assert not cluster.client.cancel(running.id)

    cluster.client.wait(running.id, PATIENCE)
    with pytest.raises(JobFailed, match="timed out"):
        cluster.client.wait(slow.id, PATIENCE)
    journal.wait_for("told to stop", count=2)


def test_a_priority_passes_the_backlog(cluster, broker, journal):
    engine = cluster.start(in_memory_workers=2)
    engine.schedule_many(cluster.job(f"j{n}") for n in range(50))
    wait_until(lambda: broker.depth() == 2)
    engine.schedule(controlled(cluster.job("urgent"), priority=5))

    cluster.start(role="worker", in_memory_workers=1)
    cluster.drain()

    assert [event.name for event in journal.events("start")][:3] == ["j0", "j1", "urgent"]


def test_queues_and_recurring_jobs_reach_their_own_workers(cluster, journal):
    cluster.start(queues="default,mail")
    plain, mail = cluster.start(role="worker"), cluster.start(role="worker", queues="mail")

    cluster.client.add_recurring("beat", controlled(cluster.job("tick"), queue="mail"), every=0.1)
    cluster.client.schedule(cluster.job("plain"))

    journal.wait_for("end", "tick", count=3)
    assert {pid for pid, _ in journal.runs("tick")} == {mail.pid}
    assert journal.wait_for("end", "plain").pid == plain.pid


def test_quorum_queues_and_a_second_host(cluster, broker, journal):
    hosts = f"guest:guest@127.0.0.1:{_free_port()},127.0.0.1:{broker.server.port}"
    cluster.options |= {"transport_url": f"rabbit://{hosts}/", "quorum_queues": True}
    engine, _ = cluster.start(), cluster.start(role="worker")
    engine.schedule_many(cluster.job(f"j{n}") for n in range(50))
    cluster.drain()
    assert len(journal.events("end")) == 50
    with pytest.raises(Exception, match="x-queue-type"):
        broker.depth()  # which declares a classic one


def test_tls_verifies_the_server(cluster, broker, journal):
    server = broker.server
    if not server.certificate.exists():
        pytest.skip("NOT TESTED over TLS: openssl is not installed")
    trust = f"?ssl_ca_file={server.certificate}"
    url = f"amqps://guest:guest@localhost:{server.tls_port}/"
    for wrong in (url, url.replace("localhost", "127.0.0.1") + trust):
        cluster.start(role="worker", transport_url=wrong).wait_for_log("certificate verify failed")

    cluster.options["transport_url"] = url + trust
    engine, worker = cluster.start(), cluster.start(role="worker")
    engine.schedule_many(cluster.job(f"j{n}") for n in range(50))
    cluster.drain()
    assert [event.pid for event in journal.events("end")] == 50 * [worker.pid]


def test_a_wrong_password_is_reported_and_not_shown(cluster, broker):
    engine = cluster.start(transport_url=broker.server.transport_url.replace(":guest", ":hunter2"))
    (problem,) = wait_until(lambda: engine.call(methodcaller("health")).problems)
    assert "ACCESS_REFUSED" in problem
    assert "hunter2" not in problem + engine.log()


def test_the_commands(cluster, broker, journal, tmp_path):
    (tmp_path / "sched.conf").write_text(
        f"[DEFAULT]\ntransport_url = {broker.server.transport_url}\n"
        f"[database]\nconnection = {cluster.url}\n[scheduler]\nexecutor = amqp\n"
        f"broker_prefix = {broker.prefix}\nheartbeat_interval = 0.25\n"
    )
    command = [sys.executable, "-m", "mistral_sched", f"--config-file={tmp_path}/sched.conf"]
    platform = {**os.environ, "POD_NAME": "pod", "CF_INSTANCE_INDEX": "2"}
    engine = cluster.start(node_name="timer")
    with subprocess.Popen([*command, "worker", "--concurrency", "1"], env=platform) as worker:
        try:
            engine.schedule(SchedulerJob(func_name="tests.support.plain_jobs.succeed"))
            cluster.hold(engine, "running")
            worker.send_signal(signal.SIGTERM)

            def listed():
                nodes = json.loads(subprocess.check_output([*command, "nodes", "--json"]))["nodes"]
                return list(map(itemgetter("name", "role", "state", "running", "done"), nodes)) == [
                    ("timer", "engine", "live", 0, 0),
                    ("pod/2", "worker", "stopping", 1, 1),
                ]

            wait_until(listed)
            left = engine.schedule(cluster.job("left"))
            journal.open_gate(EVERY_GATE)
            assert worker.wait(PATIENCE) == 0
        finally:
            worker.kill()
    assert journal.counts("end") == {"running": 1}
    assert [job.id for job in cluster.client.list_jobs()] == [left.id]
    assert b"No live worker serves" in subprocess.check_output([*command, "status"])
    assert b"messages waiting: 1" in subprocess.check_output([*command, "check"])
    nowhere = {**os.environ, "OS_DEFAULT__TRANSPORT_URL": f"amqp://127.0.0.1:{_free_port()}"}
    checked = subprocess.run([*command, "check"], env=nowhere, capture_output=True)
    assert (checked.returncode, b"trouble with: broker" in checked.stderr) == (1, True)


@pytest.mark.smoke
def test_a_worker_postpones_a_job_and_keeps_a_typed_result(cluster):
    engine, order = cluster.start(), uuid.uuid4()
    cluster.start(role="worker")
    bill = SchedulerJob.call(kit.bill, order, Decimal("1.5")).options(keep=NEVER)
    postpone = SchedulerJob.call(kit.postpone, 0.01, times=2).options(keep=NEVER)
    results = [cluster.client.result(engine.schedule(job).id, PATIENCE) for job in (bill, postpone)]
    assert results == [kit.Invoice(order, Decimal("1.5")), 3]


def test_a_workflow_goes_through_each_wait_on_workers(cluster):
    cluster.start(role="worker")
    see_through_each_wait(cluster.start(), cluster.client, PATIENCE)
