"""Receives a queue's messages for a worker."""

from __future__ import annotations

import contextlib
import json
import logging
import time
from collections import deque
from typing import Any

from mistral_sched.executors.amqp.link import Bell, Dialer, Link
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

    Acknowledgements are the valve: each one withheld takes a place in the prefetch. They protect
    no job, so none is withheld for long, and a job may outlast any acknowledgement timeout.
    """

    def __init__(self, dialer: Dialer, queue: Any, intake: Intake) -> None:
        super().__init__()
        self._dialer = dialer
        self._queue = queue
        self._intake = intake
        self._bell = Bell()
        self._link: Link | None = None
        self._subscription: str | None = None
        self._prefetch = 0
        self._unacknowledged: deque[tuple[int, float]] = deque()
        self._unclaimed: list[str] = []
        intake.runner.on_room = self._bell.ring

    def stop(self) -> None:
        super().stop()
        self._bell.ring()

    def run_once(self) -> float:
        self._claim()  # those that the store could not be asked about
        link = self._connected()
        with link.guard():
            self._regulate(link.channel)
            link.receive(0 if self._unclaimed else _TICK, self._bell)
        if not self.stopping:
            self._claim()
        return 0

    def finish(self) -> None:
        if link := self._link:
            if not (link.spent or self._unclaimed):
                with contextlib.suppress(BrokerUnavailable), link.guard():
                    self._acknowledge(link.channel, keep=0)
            link.close()  # the broker gives the rest to other workers
        self._bell.close()

    def _connected(self) -> Link:
        if self._link is None or self._link.spent:
            self._subscription, self._prefetch = None, 0
            self._unacknowledged.clear()
            self._link = link = self._dialer.dial()
            with link.guard():
                link.channel.auto_decode = False
                self._queue(link.channel).declare()
            LOG.info("Taking jobs from the queue %s", self._queue.name)
        return self._link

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
