"""Publishes to one kombu queue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mistral_sched.executors.amqp.connection import BrokerConnection, Connector
from mistral_sched.executors.broker import Outlet

Publish = Callable[[Any, Sequence[str]], None]
"""Given a channel, publishes exactly one message for each job."""


class KombuOutlet(Outlet):
    def __init__(self, connector: Connector, queue: Any, publish: Publish) -> None:
        self._connector = connector
        self._queue = queue
        self._publish = publish
        self._connection: BrokerConnection | None = None

    def send(self, ids: Sequence[str]) -> None:
        connection = self._connected()
        with connection.guard(), connection.confirming(len(ids)):
            self._publish(connection.channel, ids)

    def depth(self) -> int:
        connection = self._connected()
        with connection.guard():
            # On Redis an empty queue does not exist, and so cannot be asked about passively.
            queue = self._queue(connection.channel)
            depth: int = queue.queue_declare(passive=bool(queue.no_declare)).message_count
            connection.keep_alive()
        return depth

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _connected(self) -> BrokerConnection:
        if self._connection is None or self._connection.broken:
            self._connection = connection = self._connector.connect()
            with connection.guard():
                connection.ask_for_confirms()
                self._queue(connection.channel).declare()
        return self._connection
