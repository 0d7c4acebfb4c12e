"""`executor = amqp`: engines publish the ids of due jobs, and workers consume them."""

from __future__ import annotations

import contextlib
import json
import logging
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import kombu

from mistral_sched.config.settings import Settings
from mistral_sched.engine.intake import Intake
from mistral_sched.executors.amqp.connection import Broker, KombuOutlet, Receiver
from mistral_sched.executors.amqp.hints import send_hints_through
from mistral_sched.executors.amqp.urls import broker_for
from mistral_sched.executors.remote import BrokerUnavailable, Outlet, RemoteDriver, is_job_id
from mistral_sched.loop import Loop
from mistral_sched.stores.base import Store

LOG = logging.getLogger(__name__)

_JSON = "application/json"
_MAX_BODY = 1000
_MAX_PREFETCH = 65535
_TICK = 0.2
_MAX_HELD = 0.5


class AmqpDriver(RemoteDriver):
    def __init__(self, store: Store, settings: Settings) -> None:
        super().__init__(store, settings)
        self._broker = broker_for(settings)
        send_hints_through(self._broker, store, settings.broker_prefix)

    def outlet(self, queue: str) -> Outlet:
        declared = self._queue(queue)

        def publish(channel: Any, ids: Sequence[str]) -> None:
            # Not persistent: the store is, and a lost message is sent again.
            for job_id in ids:
                body = json.dumps({"job": job_id}).encode()
                message = channel.prepare_message(body, content_type=_JSON)
                channel.basic_publish(message, "", declared.name, mandatory=True)

        return KombuOutlet(self._broker, declared, publish)

    def consumer(self, intake: Intake) -> Loop:
        return Consumer(self._broker, self._queue(intake.queue.name), intake)

    def _queue(self, queue: str) -> Any:
        kind = {"x-queue-type": "quorum"} if self.settings.quorum_queues else None
        return kombu.Queue(f"{self.settings.broker_prefix}.{queue}", queue_arguments=kind)


class Consumer(Loop):
    """Lets the broker deliver only as many messages as there is room for jobs.

    It does so by withholding acknowledgements: each takes a place in the prefetch. They protect
    no job, so none is withheld for long, and a job may outlast any acknowledgement timeout.
    """

    def __init__(self, broker: Broker, queue: Any, intake: Intake) -> None:
        super().__init__()
        self._queue = queue
        self._intake = intake
        self._receiver = Receiver(broker, self._on_connect)
        self._subscription: str | None = None
        self._prefetch = 0
        self._unacknowledged: deque[tuple[int, float]] = deque()
        self._received: list[str] = []

    def wake(self) -> None:
        super().wake()
        self._receiver.wake()

    def stop(self) -> None:
        super().stop()
        self._receiver.wake()

    def run_once(self) -> float:
        self._pass_on()  # those that the store could not be asked about
        with self._receiver.channel() as channel:
            self._regulate(channel)
        self._receiver.deliver(0 if self._received else _TICK)
        if not self.stopping:
            self._pass_on()
        return 0

    def finish(self) -> None:
        if self._receiver.connected and not self._received:
            with contextlib.suppress(BrokerUnavailable), self._receiver.channel() as channel:
                self._acknowledge(channel, keep=0)
        self._receiver.close()  # the broker gives the rest to other workers

    def _on_connect(self, channel: Any) -> None:
        self._subscription, self._prefetch = None, 0
        self._unacknowledged.clear()
        channel.auto_decode = False
        self._queue(channel).declare()
        LOG.info("Taking jobs from the queue %s", self._queue.name)

    def _pass_on(self) -> None:
        self._intake.take(self._received)
        self._received = []

    def _regulate(self, channel: Any) -> None:
        room = min(self._intake.queue.room(), _MAX_PREFETCH)
        held = self._unacknowledged
        if room <= self._prefetch:
            self._acknowledge(channel, keep=self._prefetch - room)
            if not held or time.monotonic() - held[0][1] < _MAX_HELD:
                return
        # A prefetch is fixed for a subscription, unless it is global, which RabbitMQ 4 refuses.
        if self._subscription is not None:
            channel.basic_cancel(self._subscription)
        if not self._received:
            self._acknowledge(channel, keep=0)
        self._subscription, self._prefetch = None, max(room - len(self._received), 0)
        if self._prefetch:
            channel.basic_qos(0, self._prefetch, False)
            self._subscription = channel.basic_consume(self._queue.name, callback=self._on_message)

    def _acknowledge(self, channel: Any, keep: int) -> None:
        held = self._unacknowledged
        if tags := [held.popleft()[0] for _ in range(len(held) - keep)]:
            channel.basic_ack(tags[-1], multiple=True)

    def _on_message(self, message: Any) -> None:
        self._unacknowledged.append((message.delivery_tag, time.monotonic()))
        if job_id := _job_in(message):
            self._received.append(job_id)
        else:  # it may hold anything, so it is not shown
            size, queue = len(message.body), self._queue.name
            LOG.warning("Dropped a message of %d bytes in %s: it names no job in JSON", size, queue)


def _job_in(message: Any) -> str | None:
    if message.properties.get("content_type") == _JSON and len(message.body) <= _MAX_BODY:
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            job_id: str = json.loads(message.body)["job"]
            return job_id if is_job_id(job_id) else None
    return None
