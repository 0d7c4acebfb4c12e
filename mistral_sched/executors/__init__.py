"""Where a due job runs."""

from __future__ import annotations

from mistral_sched import plugins
from mistral_sched.config.settings import Settings
from mistral_sched.errors import ConfigError
from mistral_sched.executors.base import Driver
from mistral_sched.executors.local import LocalDriver
from mistral_sched.stores.base import Store


def open_driver(store: Store, settings: Settings) -> Driver:
    if settings.broker_wake_ups:  # first, so that it wins over a driver's own broker
        _wake_through_broker(store, settings)
    # The default does not pay for a search of the installed packages.
    name = settings.executor
    kind: type[Driver] = LocalDriver if name == "local" else plugins.load("executor", name)
    return kind(store, settings)


def _wake_through_broker(store: Store, settings: Settings) -> None:
    if not settings.transport_url:
        raise ConfigError("broker_wake_ups needs a broker; set [DEFAULT] transport_url")
    try:
        from mistral_sched.executors.amqp.wake_ups import route_wake_ups
    except ImportError as error:
        raise ConfigError(
            f"cannot use broker_wake_ups: {error}; install mistral-sched[amqp]"
        ) from error
    route_wake_ups(store, settings)
