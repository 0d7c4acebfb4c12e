"""Carries hints through a fanout exchange, for a store that has no notifications."""

from __future__ import annotations

import contextlib
import logging
import threading
from typing import Any

from mistral_sched.executors.amqp.connection import BrokerConnection, Connector, SelfPipe
from mistral_sched.executors.broker import BrokerUnavailable
from mistral_sched.forking import ForkAware
from mistral_sched.stores.lines import Hint, Notifications

LOG = logging.getLogger(__name__)

_TICK = 0.25
_MAX_QUEUED = 1000
_BY_KEY = {hint.value: hint for hint in Hint}


class HintRelay(ForkAware):
    """Publishes on a thread, so that no caller waits for the broker.

    The thread ends when it is idle and is no daemon, so a script's last hint still goes out.
    """

    def __init__(self, connector: Connector, prefix: str) -> None:
        self._connector = connector
        self._exchange = f"{prefix}.hints"
        self._after_fork_in_child()
        self._watch_forks()

    def _after_fork_in_child(self) -> None:
        self._lock = threading.Lock()
        self._wanted: set[Hint | None] = set()  # None asks to close the connection
        self._busy = False
        self._connection: BrokerConnection | None = None

    def line(self) -> Notifications:
        return _Subscription(self._connector, self._exchange)

    def announce(self, hint: Hint | None) -> None:
        with self._lock:
            self._wanted.add(hint)
            if not self._busy:
                thread = threading.Thread(target=self._work, name="mistral_sched-relay")
                thread.daemon = False  # or it would inherit the setting of this thread
                with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                    thread.start()
                    self._busy = True

    def close(self) -> None:
        if self._busy or self._connection:
            self.announce(None)

    def _work(self) -> None:
        while True:
            with self._lock:
                wanted, self._wanted = self._wanted, set()
                if not wanted:
                    self._busy = False
                    return
            if hints := [hint for hint in wanted if hint]:
                self._publish(hints)
            if None in wanted and self._connection:
                self._connection.close()
                self._connection = None

    def _publish(self, hints: list[Hint]) -> None:
        for _ in range(2 if self._connection else 1):  # an idle connection may have been cut
            try:
                connection = self._connection = self._connection or self._connect()
                with connection.guard(), connection.confirming(len(hints)):
                    for hint in hints:
                        empty = connection.channel.prepare_message(b"")
                        connection.channel.basic_publish(empty, self._exchange, hint.value)
                return
            except BrokerUnavailable as error:
                self._connection = None
                LOG.debug("A hint may be lost: %s", error)

    def _connect(self) -> BrokerConnection:
        connection = self._connector.connect(heartbeats=False)  # no thread stays to send them
        with connection.guard():
            connection.ask_for_confirms()
            _declare(connection.channel, self._exchange)
        return connection


class _Subscription(Notifications):
    def __init__(self, connector: Connector, exchange: str) -> None:
        self._connector = connector
        self._exchange = exchange
        self._self_pipe = SelfPipe()
        self._connection: BrokerConnection | None = None
        self._interrupted = False
        self._received = set(Hint)

    def usable(self) -> bool:
        return True

    def receive(self) -> set[Hint]:
        if self._interrupted:
            raise BrokerUnavailable("the wait for hints was interrupted")
        if self._connection is None:
            self._connection = self._connector.connect()
            with self._connection.guard():
                self._subscribe(self._connection.channel)
        else:
            with self._connection.guard():
                self._connection.receive(_TICK, self._self_pipe)
        received, self._received = self._received, set()
        return received

    def _subscribe(self, channel: Any) -> None:
        _declare(channel, self._exchange)
        queue = channel.queue_declare(exclusive=True, arguments={"x-max-length": _MAX_QUEUED}).queue
        channel.queue_bind(queue, self._exchange)
        channel.basic_consume(queue, no_ack=True, callback=self._on_message)

    def _on_message(self, message: Any) -> None:
        if hint := _BY_KEY.get(message.delivery_info["routing_key"]):
            self._received.add(hint)

    def interrupt(self) -> None:
        self._interrupted = True
        self._self_pipe.wake_up()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._self_pipe.close()


def _declare(channel: Any, exchange: str) -> None:
    channel.exchange_declare(exchange, "fanout", durable=True, auto_delete=False)
