"""Messages, brokers, workers and engines that fail."""

import json
import pickle
import time
from operator import methodcaller

import pytest

from mistral_sched import JobFailed
from tests.support import jobs
from tests.support.engines import LEASE, NEVER, NO_RESCUE, PATIENCE
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.stores("postgresql"), pytest.mark.usefixtures("broker")]


def many(cluster, count, **arguments):
    return [cluster.job(f"j{n}", **arguments) for n in range(count)]


def each_once(count):
    return {f"j{n}": 1 for n in range(count)}


@pytest.mark.stores("postgresql", "etcd")
def test_a_purged_or_deleted_queue_is_filled_again(cluster, broker, journal):
    cluster.options |= NO_RESCUE
    cluster.start().schedule_many(many(cluster, 5))
    wait_until(lambda: broker.depth() == 5)

    assert broker.purge() == 5
    wait_until(lambda: broker.depth() == 5)
    broker.use(methodcaller("queue_delete", broker.queue))

    cluster.start(role="worker")
    cluster.drain()
    assert journal.counts("start") == each_once(5)


def test_a_send_that_cannot_be_routed_is_noticed(cluster, broker, journal):
    cluster.options |= {**NO_RESCUE, "resend_after": NEVER, "broker_timeout": NEVER}
    engine, worker = cluster.start(), cluster.start(role="worker")
    engine.schedule(cluster.job("before"))
    cluster.drain()
    worker.stop(graceful=True)
    broker.use(methodcaller("queue_delete", broker.queue))

    engine.schedule(cluster.job("after"))

    engine.wait_for_log("could not route")
    cluster.start(role="worker")
    journal.wait_for("end", "after")


def test_doubled_and_foreign_messages_do_nothing(cluster, broker, journal):
    engine, *workers = cluster.start(), cluster.start(role="worker"), cluster.start(role="worker")
    running = cluster.hold(engine, "running")
    early = engine.schedule(cluster.job("early", run_after=NEVER))
    junk = [b"", b"\xff\x00", b"{", b"[]", b"null", b"[" * 999, b"x" * 10**6, b'{"job": "\\u0000"}']
    for body in [*junk, b'{"job": 7}', b'{"task": "add"}']:
        broker.publish(body)
    broker.publish(pickle.dumps({"job": running.id}), "application/x-python-serialize")
    broker.publish(b"{}", correlation_id=b"\xff\xfe")
    for job_id in 4 * [running.id, early.id]:
        broker.publish(json.dumps({"job": job_id}).encode())

    wait_until(lambda: sum(worker.log().count("Dropped a message") for worker in workers) == 12)
    cluster.client.wait(engine.schedule(cluster.job("after")).id, PATIENCE)
    journal.open_gate("running")
    cluster.client.wait(running.id, PATIENCE)

    assert journal.counts("start") == {"running": 1, "after": 1}
    assert not any("will retry" in worker.log() for worker in workers)


@pytest.fixture
def ack_timeout(rabbitmq):
    rabbitmq.configure(consumer_timeout=3000, channel_tick_interval=250)
    yield 3
    rabbitmq.configure(consumer_timeout=1_800_000, channel_tick_interval=60_000)


def test_jobs_outlast_the_acknowledgement_timeout_and_the_heartbeat(cluster, journal, ack_timeout):
    cluster.options |= {"broker_timeout": 2, "in_memory_workers": 1}
    engine, worker = cluster.start(), cluster.start(role="worker")
    long = 2 * ack_timeout
    engine.schedule(cluster.job("delayed", run_after=long))
    engine.schedule(cluster.job("slow", seconds=long))
    engine.schedule(cluster.job("queued"))
    cluster.drain()
    assert journal.counts("start") == {"delayed": 1, "slow": 1, "queued": 1}
    assert worker.log().count("Taking jobs from") == 1
    assert "seem lost" not in engine.log()


def test_a_long_backlog_multiplies_nothing(cluster, broker, journal):
    cluster.options |= {"resend_after": 0.1, "pickup_job_after": 0.1, "max_deliveries": 1}
    engine = cluster.start()
    stored = engine.schedule_many(many(cluster, 8))
    wait_until(lambda: broker.depth() == 8)
    cluster.start()  # idle, and polling for overdue jobs

    time.sleep(2)

    assert broker.depth() == 8
    engine.schedule_many(many(cluster, 300)[8:])
    time.sleep(2)
    assert broker.depth() <= 2 * (10 + 5)  # a window for each engine, and a few probes
    assert {cluster.client.get(job.id).attempt for job in stored} == {0}
    cluster.start(role="worker")
    cluster.drain()
    assert journal.counts("start") == each_once(300)


def test_a_stall_during_1000_sends(cluster, broker_proxy, journal):
    cluster.options |= {"transport_url": broker_proxy.url, "broker_timeout": 1}
    engine, worker = cluster.start(), cluster.start(role="worker")
    cluster.hold(engine, "held")
    engine.schedule_many(cluster.job(f"j{n}", run_after=n / 1000) for n in range(1000))
    journal.wait_for("end")

    broker_proxy.stall()
    engine.schedule(cluster.job("meanwhile"))
    engine.wait_for_log("did not answer in 1 s")
    worker.wait_for_log("The consumer will retry")
    assert not engine.call(methodcaller("health")).ok
    time.sleep(LEASE)
    broker_proxy.resume()

    journal.open_gate("held")
    cluster.drain()
    assert journal.counts("start") == {**each_once(1000), "held": 1, "meanwhile": 1}
    wait_until(lambda: engine.call(methodcaller("health")).ok)


def test_a_crash_of_the_broker_during_1000_sends(cluster, broker, journal):
    cluster.options |= NO_RESCUE
    engine, _ = cluster.start(), cluster.start(role="worker")
    engine.schedule_many(many(cluster, 1000, gate="held"))
    journal.wait_for("start", count=10)
    wait_until(broker.depth)

    broker.server.kill()
    journal.open_gate("held")
    journal.wait_for("end", count=10)
    broker.server.start()

    cluster.drain()
    assert journal.counts("start") == each_once(1000)


def test_past_the_deadline_jobs_fail_with_the_brokers_error(cluster, broker_proxy, journal):
    broker_proxy.refuse()
    engine = cluster.start(transport_url=broker_proxy.url, send_deadline=0.5)
    cluster.start(role="worker")
    stored = engine.schedule_many(many(cluster, 30))
    cluster.drain()

    for job in stored:
        with pytest.raises(JobFailed, match=r"send_deadline.*the broker at .*guest:\*\*@"):
            cluster.client.wait(job.id, 0)
    broker_proxy.resume()
    wait_until(lambda: engine.call(methodcaller("health")).ok)
    assert cluster.client.retry(stored[0].id)
    assert journal.wait_for("end").attempt == 1


def test_a_dead_engines_jobs_are_not_run_again(cluster, broker, journal):
    first, worker = cluster.start(), cluster.start(role="worker", in_memory_workers=1)
    cluster.hold(first, "running")
    stored = first.schedule_many(many(cluster, 15))
    wait_until(lambda: broker.depth() >= 10)
    owner = cluster.client.get(stored[0].id).owner

    first.kill()
    cluster.start()

    wait_until(lambda: cluster.client.get(stored[0].id).owner != owner)
    journal.open_gate("running")
    cluster.drain()
    assert journal.counts("start") == {**each_once(15), "running": 1}
    assert journal.runs("running") == [(worker.pid, 1)]


@pytest.mark.stores("postgresql", "mysql")
def test_a_dead_workers_job_goes_to_another(cluster, journal):
    cluster.options |= NO_RESCUE  # so it is the session lock that tells
    engine, first = cluster.start(), cluster.start(role="worker")
    cluster.hold(engine, "job")
    second = cluster.start(role="worker")

    first.kill()

    journal.wait_for("start", count=2)
    assert journal.runs("job") == [(first.pid, 1), (second.pid, 2)]


def test_a_claim_whose_reply_is_lost_is_repeated(cluster, journal):
    cluster.options |= {**NO_RESCUE, "resend_after": NEVER}
    with Proxy(cluster.url) as proxy:
        engine, worker = cluster.start(), cluster.start(proxy.url, role="worker")
        dropped = proxy.drop_next_reply(b"scheduled_jobs.serializers")
        engine.schedule(cluster.job("job"))
        cluster.drain()
    assert dropped.is_set()
    assert journal.runs("job") == [(worker.pid, 1)]


def test_a_job_that_kills_workers_is_the_only_one_blamed(cluster, journal):
    cluster.options |= {"max_deliveries": 2}
    engine, worker = cluster.start(), cluster.start(role="worker")
    poison = cluster.job("poison", jobs.crash)
    engine.schedule_many([*many(cluster, 5, seconds=0.1), poison])
    while cluster.client.has_scheduled_jobs():
        wait_until(lambda: not (worker.alive and cluster.client.has_scheduled_jobs()))  # noqa: B023
        if not worker.alive:
            worker = start_unless_killed(cluster)

    (failed,) = cluster.client.list_jobs()
    assert (failed.key, "max_deliveries" in failed.error) == ("poison", True)
    assert journal.counts("end").keys() == each_once(5).keys()


def start_unless_killed(cluster):
    try:
        return cluster.start(role="worker")
    except EOFError:
        return cluster.engines[-1]


def test_a_job_expires_while_its_message_waits_for_a_worker(cluster, journal):
    cluster.start().schedule(cluster.job("late").options(expire_after=0.5, keep=60))
    wait_until(cluster.client.history)
    cluster.start(role="worker")
    cluster.client.schedule(cluster.job("next"))
    cluster.drain()

    assert journal.counts("start") == {"next": 1}
    assert [record.outcome for record in cluster.client.history()] == ["expired"]


def test_missing_code_is_tried_again_only_when_the_workers_change(cluster, journal):
    engine, old = cluster.start(), cluster.start(role="worker", allowed_modules="os")
    engine.schedule(cluster.job("new"))
    old.wait_for_log("outside allowed_modules")
    time.sleep(1.5)  # six polls
    assert old.log().count("outside allowed_modules") <= 2  # the old worker was itself a change

    old.stop(graceful=True)
    new = cluster.start(role="worker")

    assert journal.wait_for("end", "new").pid == new.pid
