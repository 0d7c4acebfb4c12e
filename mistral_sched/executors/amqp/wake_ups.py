"""`broker_wake_ups`: hints go over `transport_url`, whatever the executor."""

from __future__ import annotations

from mistral_sched.config.settings import Settings
from mistral_sched.executors.amqp.hints import HintRelay
from mistral_sched.executors.amqp.transport import connector_for
from mistral_sched.stores.base import Store


def route_wake_ups(store: Store, settings: Settings) -> None:
    connector = connector_for(settings)  # a bad URL is refused on every store
    if store.hint_line is not None:
        return
    relay = HintRelay(connector, settings.broker_prefix)
    store.route_hints(relay.line, relay.announce)
    close_store = store.close

    def close() -> None:
        relay.close()
        close_store()

    # With the store, not the driver: an engine's last hint may come after `stop()` has returned.
    store.close = close  # type: ignore[method-assign]
