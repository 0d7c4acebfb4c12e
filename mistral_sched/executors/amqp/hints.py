"""Carries hints through a fanout exchange, for a store whose own may not reach every process."""

from __future__ import annotations

import functools
import logging
from typing import Any

from mistral_sched.executors.amqp.connection import Broker, Publisher, Receiver
from mistral_sched.executors.remote import BrokerUnavailable
from mistral_sched.stores.base import Store
from mistral_sched.stores.relay import Relay
from mistral_sched.stores.sessions import Hint, Notifications

LOG = logging.getLogger(__name__)

_TICK = 0.25
_MAX_QUEUED = 1000
_BY_KEY = {hint.value: hint for hint in Hint}


def send_hints_through(broker: Broker, store: Store, prefix: str) -> None:
    """A store whose own hints reach every process goes on using them."""
    own = store.notifier
    if own.listen is None or (isinstance(own, Relay) and own.yields_to_broker):
        store.notifier = BrokerNotifier(broker, prefix)


class BrokerNotifier(Relay):
    def __init__(self, broker: Broker, prefix: str) -> None:
        self._broker = broker
        self._exchange = f"{prefix}.hints"
        self.listen = functools.partial(_Subscription, broker, self._exchange)
        super().__init__()

    def _after_fork_in_child(self) -> None:
        super()._after_fork_in_child()
        declare = functools.partial(_declare, self._exchange)
        self._publisher = Publisher(self._broker, declare, heartbeats=False)  # no thread stays

    def close(self) -> None:
        if self._thread or self._publisher.connected:
            self.send(None)

    def _disconnect(self) -> None:
        self._publisher.close()

    def _deliver(self, hints: frozenset[Hint]) -> None:
        for _ in range(2 if self._publisher.connected else 1):  # an idle one may have been cut
            try:
                with self._publisher.confirming(len(hints)) as channel:
                    for hint in hints:
                        empty = channel.prepare_message(b"")
                        channel.basic_publish(empty, self._exchange, hint.value)
                return
            except BrokerUnavailable as error:
                LOG.debug("A hint may be lost: %s", error)


class _Subscription(Receiver, Notifications):
    def __init__(self, broker: Broker, exchange: str) -> None:
        super().__init__(broker, self._subscribe)
        self._exchange = exchange
        self._interrupted = False
        self._received = set(Hint)

    def usable(self) -> bool:
        return True

    def receive(self) -> set[Hint]:
        if self._interrupted:
            raise BrokerUnavailable("the wait for hints was interrupted")
        self.deliver(_TICK if self.connected else 0)
        received, self._received = self._received, set()
        return received

    def _subscribe(self, channel: Any) -> None:
        _declare(self._exchange, channel)
        queue = channel.queue_declare(exclusive=True, arguments={"x-max-length": _MAX_QUEUED}).queue
        channel.queue_bind(queue, self._exchange)
        channel.basic_consume(queue, no_ack=True, callback=self._on_message)

    def _on_message(self, message: Any) -> None:
        if hint := _BY_KEY.get(message.delivery_info["routing_key"]):
            self._received.add(hint)

    def interrupt(self) -> None:
        self._interrupted = True
        self.wake()


def _declare(exchange: str, channel: Any) -> None:
    channel.exchange_declare(exchange, "fanout", durable=True, auto_delete=False)
