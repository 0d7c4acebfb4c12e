"""`broker_wake_ups`: a broker wakes the engines of a store that may not reach them all."""

import subprocess
import sys

import pytest

from mistral_sched import ConfigError, create_scheduler
from mistral_sched.executors.amqp.hints import BrokerNotifier
from tests.support.clusters import NO_HEARTBEATS
from tests.support.waiting import wait_until


@pytest.mark.slow
@pytest.mark.stores("mysql")
def test_the_broker_alone_brings_a_clients_job_to_a_local_executor(cluster, journal, broker):
    cluster.options |= NO_HEARTBEATS | {"executor": "local", "broker_wake_ups": True}
    engine, client = cluster.start(), cluster.scheduler()

    for name in ("first", "second", "third"):  # starting and subscribing may each find one
        client.schedule(cluster.job(name))
        assert journal.wait_for("end", name).pid == engine.pid

    notifier = client.store.notifier
    wait_until(lambda: notifier._publisher.connected)
    client.stop()
    wait_until(lambda: not notifier._publisher.connected and not notifier._thread)


@pytest.mark.stores("sqlite")
def test_a_store_with_wake_ups_of_its_own_keeps_them(cluster):
    cluster.options |= NO_HEARTBEATS | {"broker_wake_ups": True, "transport_url": "amqp://unused"}
    store = cluster.scheduler().store

    assert not isinstance(store.notifier, BrokerNotifier)
    assert store.notifier.listen


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    ("transport_url", "message"),
    [(None, r"broker_wake_ups .* set \[DEFAULT\] transport_url"), ("kafka://mq", "amqp://")],
)
def test_it_needs_a_brokers_url(url, transport_url, message):
    with pytest.raises(ConfigError, match=message):
        create_scheduler(url, broker_wake_ups=True, transport_url=transport_url)


@pytest.mark.stores("sqlite")
def test_a_missing_extra_is_named(url):
    script = (
        "import sys; sys.modules['kombu'] = None; import mistral_sched; "
        f"mistral_sched.create_scheduler({url!r}, broker_wake_ups=True, transport_url='amqp://mq')"
    )
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "install mistral-sched[amqp]" in errors.splitlines()[-1]
