"""Fixtures for tests on RabbitMQ."""

import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import kombu
import pytest

from tests.support.proxy import Proxy
from tests.support.rabbitmq import started_rabbitmq
from tests.support.servers import _free_port


@pytest.fixture(scope="session")
def rabbitmq():
    """With a second port that speaks TLS as `localhost`."""
    settings, tls_port = {}, _free_port()
    with tempfile.TemporaryDirectory(prefix="mistral-sched-") as name:
        directory = Path(name)
        if shutil.which("openssl"):
            _make_certificate(directory)
            settings["listeners.ssl.1"] = f"127.0.0.1:{tls_port}"
            settings |= {f"ssl_options.{kind}file": directory / kind for kind in ("cert", "key")}
        with started_rabbitmq(settings=settings) as server:
            server.tls_port, server.certificate = tls_port, directory / "cert"
            yield server


def _make_certificate(directory):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    names = ["-addext", "subjectAltName=DNS:localhost"]
    subprocess.run([*command.split(), *names], cwd=directory, check=True, capture_output=True)
    for path in (directory, *directory.iterdir()):
        path.chmod(0o755)  # under root, the server runs as another user


class Broker:
    """A test's own names on the shared server."""

    def __init__(self, server):
        self.server = server
        self.prefix = f"test-{uuid.uuid4().hex}"
        self.queue = f"{self.prefix}.default"

    def use(self, action):
        with kombu.Connection(self.server.url, transport_options={"confirm_publish": True}) as link:
            channel = link.channel()
            channel.queue_declare(self.queue, durable=True, auto_delete=False)
            return action(channel)

    def state(self):
        return self.use(lambda channel: channel.queue_declare(self.queue, passive=True))

    def depth(self):
        return self.state().message_count

    def consumers(self):
        return self.state().consumer_count

    def purge(self):
        return self.use(lambda channel: channel.queue_purge(self.queue))

    def publish(self, body, content_type="application/json", **properties):
        def publish(channel):
            message = channel.prepare_message(
                body, content_type=content_type, properties=properties
            )
            channel.basic_publish(message, "", self.queue)

        self.use(publish)


@pytest.fixture
def broker(rabbitmq, cluster):
    """The cluster's engines and workers use it from now on. `cluster.client` does not."""
    rabbitmq.start()
    broker = Broker(rabbitmq)
    cluster.options |= {
        "executor": "amqp",
        "transport_url": rabbitmq.transport_url,
        "broker_prefix": broker.prefix,
        "resend_after": 0.5,
    }
    return broker


@pytest.fixture
def broker_proxy(rabbitmq):
    with Proxy(rabbitmq.transport_url) as proxy:
        yield proxy
