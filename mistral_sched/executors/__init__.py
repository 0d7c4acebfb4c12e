"""Where a due job runs."""

from __future__ import annotations

from mistral_sched import plugins
from mistral_sched.config.settings import Settings
from mistral_sched.executors.base import Driver
from mistral_sched.executors.local import LocalDriver
from mistral_sched.stores.base import Store


def open_driver(store: Store, settings: Settings) -> Driver:
    # The default does not pay for a search of the installed packages.
    name = settings.executor
    kind: type[Driver] = LocalDriver if name == "local" else plugins.load("executor", name)
    return kind(store, settings)
