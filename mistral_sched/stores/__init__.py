"""Stores, loaded by the scheme of their URL."""

from __future__ import annotations

import re
from importlib import metadata
from typing import TYPE_CHECKING, Any, NoReturn

from stevedore import driver

from mistral_sched.clock import Clock
from mistral_sched.errors import ConfigError
from mistral_sched.settings import Settings
from mistral_sched.stores.base import Store

if TYPE_CHECKING:
    from sqlalchemy import Engine

NAMESPACE = "mistral_sched.stores"


def open_store(connection: str | Engine, settings: Settings, clock: Clock | None = None) -> Store:
    """Open a store. With `clock`, that clock stands in for the store's own."""
    scheme = re.match(r"(\w+)(\+\w+)?://", str(getattr(connection, "url", connection)))
    known = metadata.entry_points(group=NAMESPACE).names
    if not scheme or scheme[1] not in known:
        problem = f"no store is called {scheme[1]!r}" if scheme else "it is not a URL"
        raise ConfigError(
            f"cannot use the connection: {problem}. Give a URL such as sqlite:///jobs.db; "
            f"the known stores are {', '.join(sorted(known))}"
        )
    plugin: Any = driver.DriverManager(NAMESPACE, scheme[1], on_load_failure_callback=_refuse)
    store: Store = plugin.driver(connection, settings, clock)
    return store


def _refuse(_manager: object, entry_point: metadata.EntryPoint, error: BaseException) -> NoReturn:
    raise ConfigError(f"cannot load the {entry_point.name} store: {error}") from error
