"""Receives a queue's messages for a worker."""

from __future__ import annotations

import contextlib
import json
import logging
import time
from collections import deque
from typing import Any

from mistral_sched.executors.amqp.connection import BrokerConnection, Connector, SelfPipe
from mistral_sched.executors.broker import BrokerUnavailable, is_job_id
from mistral_sched.executors.intake import Intake
from mistral_sched.loop import Loop

LOG = logging.getLogger(__name__)

JSON = "application/json"
_MAX_BODY = 1000
_MAX_PREFETCH = 65535
_TICK = 0.2
_MAX_HELD = 0.5


class Consumer(Loop):
    """Lets the broker deliver only as many messages as there is room for jobs.

    It does so by withholding acknowledgements: each takes a place in the prefetch. They protect
    no job, so none is withheld for long, and a job may outlast any acknowledgement timeout.
    """

    def __init__(self, connector: Connector, queue: Any, intake: Intake) -> None:
        super().__init__()
        self._connector = connector
        self._queue = queue
        self._intake = intake
        self._self_pipe = SelfPipe()
        self._connection: BrokerConnection | None = None
        self._subscription: str | None = None
        self._prefetch = 0
        self._unacknowledged: deque[tuple[int, float]] = deque()
        self._unclaimed: list[str] = []

    def wake(self) -> None:
        super().wake()
        self._self_pipe.wake_up()

    def stop(self) -> None:
        super().stop()
        self._self_pipe.wake_up()

    def run_once(self) -> float:
        self._claim()  # those that the store could not be asked about
        connection = self._connected()
        with connection.guard():
            self._regulate(connection.channel)
            connection.receive(0 if self._unclaimed else _TICK, self._self_pipe)
        if not self.stopping:
            self._claim()
        return 0

    def finish(self) -> None:
        if connection := self._connection:
            if not (connection.broken or self._unclaimed):
                with contextlib.suppress(BrokerUnavailable), connection.guard():
                    self._acknowledge(connection.channel, keep=0)
            connection.close()  # the broker gives the rest to other workers
        self._self_pipe.close()

    def _connected(self) -> BrokerConnection:
        if self._connection is None or self._connection.broken:
            self._subscription, self._prefetch = None, 0
            self._unacknowledged.clear()
            self._connection = connection = self._connector.connect()
            with connection.guard():
                connection.channel.auto_decode = False
                self._queue(connection.channel).declare()
            LOG.info("Taking jobs from the queue %s", self._queue.name)
        return self._connection

    def _claim(self) -> None:
        self._intake.take(self._unclaimed)
        self._unclaimed = []

    def _regulate(self, channel: Any) -> None:
        room = min(self._intake.runner.room(), _MAX_PREFETCH)
        held = self._unacknowledged
        if room <= self._prefetch:
            self._acknowledge(channel, keep=self._prefetch - room)
            if not held or time.monotonic() - held[0][1] < _MAX_HELD:
                return
        # A prefetch is fixed for a subscription, unless it is global, which RabbitMQ 4 refuses.
        if self._subscription is not None:
            channel.basic_cancel(self._subscription)
        if not self._unclaimed:
            self._acknowledge(channel, keep=0)
        self._subscription, self._prefetch = None, max(room - len(self._unclaimed), 0)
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
            self._unclaimed.append(job_id)
        else:  # it may hold anything, so it is not shown
            size, queue = len(message.body), self._queue.name
            LOG.warning("Dropped a message of %d bytes in %s: it names no job in JSON", size, queue)


def _job_in(message: Any) -> str | None:
    if message.properties.get("content_type") == JSON and len(message.body) <= _MAX_BODY:
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            job_id: str = json.loads(message.body)["job"]
            return job_id if is_job_id(job_id) else None
    return None
