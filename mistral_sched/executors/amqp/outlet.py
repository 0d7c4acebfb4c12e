"""Publishes to one kombu queue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mistral_sched.executors.amqp.link import Dialer, Link
from mistral_sched.executors.broker import Outlet

Publish = Callable[[Any, Sequence[str]], None]
"""Given a channel, publishes exactly one message for each job."""


class KombuOutlet(Outlet):
    def __init__(self, dialer: Dialer, queue: Any, publish: Publish) -> None:
        self._dialer = dialer
        self._queue = queue
        self._publish = publish
        self._link: Link | None = None

    def send(self, ids: Sequence[str]) -> None:
        link = self._connected()
        with link.guard(), link.confirming(len(ids)):
            self._publish(link.channel, ids)

    def depth(self) -> int:
        link = self._connected()
        with link.guard():
            # On Redis an empty queue does not exist, and so cannot be asked about passively.
            queue = self._queue(link.channel)
            depth: int = queue.queue_declare(passive=bool(queue.no_declare)).message_count
            link.keep_alive()
        return depth

    def close(self) -> None:
        if self._link:
            self._link.close()

    def _connected(self) -> Link:
        if self._link is None or self._link.spent:
            self._link = link = self._dialer.dial()
            with link.guard():
                link.ask_for_confirms()
                self._queue(link.channel).declare()
        return self._link
