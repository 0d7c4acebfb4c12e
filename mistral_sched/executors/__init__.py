"""Where a due job runs."""

from __future__ import annotations

import dataclasses

from mistral_sched import plugins
from mistral_sched.config.options import IN_ENGINE
from mistral_sched.config.settings import Settings
from mistral_sched.engine.drivers import Driver
from mistral_sched.errors import ConfigError
from mistral_sched.stores.base import Store


class Drivers:
    """A driver for each executor that the options name, and which of them each queue has."""

    def __init__(self, store: Store, settings: Settings) -> None:
        if settings.broker_wake_ups:  # first, so that it wins over a driver's own broker
            _wake_through_broker(store, settings)
        self._settings = settings
        self.by_name = {
            name: _kind(name)(store, dataclasses.replace(settings, executor=name))
            for name in dict.fromkeys([settings.executor, *settings.routes.values()])
        }

    def of(self, queue: str) -> Driver:
        return self.by_name[self._settings.executor_of(queue)]

    def sender_of(self, queue: str) -> Driver:
        """For a worker. Where a queue's executor sends nothing, `executor` brings the jobs."""
        name = self._settings.executor_of(queue)
        return self.by_name[self._settings.executor if name in IN_ENGINE else name]


def _kind(name: str) -> type[Driver]:
    # The default does not pay for a search of the installed packages.
    kind: type[Driver] = Driver if name == "local" else plugins.load("executor", name)
    return kind


def _wake_through_broker(store: Store, settings: Settings) -> None:
    if not settings.transport_url:
        raise ConfigError("broker_wake_ups needs a broker; set [DEFAULT] transport_url")
    try:
        from mistral_sched.executors.amqp.hints import send_hints_through
        from mistral_sched.executors.amqp.urls import broker_for
    except ImportError as error:
        raise ConfigError(
            f"cannot use broker_wake_ups: {error}; install mistral-sched[amqp]"
        ) from error
    send_hints_through(broker_for(settings), store, settings.broker_prefix)
