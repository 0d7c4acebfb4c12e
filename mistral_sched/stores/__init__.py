"""Stores, loaded by the scheme of their URL."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from mistral_sched import plugins
from mistral_sched.clock import Clock
from mistral_sched.config.settings import Settings
from mistral_sched.errors import ConfigError
from mistral_sched.stores.base import NO_SCHEMAS, Store

if TYPE_CHECKING:
    from sqlalchemy import Engine


def store_class(connection: str | Engine, settings: Settings | None = None) -> type[Store]:
    """With `settings`, refuse a store that would ignore one of them."""
    scheme = re.match(r"(\w+)(\+\w+)?://", str(getattr(connection, "url", connection)))
    if not scheme:
        raise ConfigError(
            "cannot use the connection: it is not a URL. Give a URL such as sqlite:///jobs.db; "
            f"the known stores are {', '.join(plugins.names('store'))}"
        )
    found: type[Store] = plugins.load("store", scheme[1])
    if settings and settings.schema is not None and not getattr(found, "takes_schema", False):
        raise ConfigError(NO_SCHEMAS)
    return found


def open_store(connection: str | Engine, settings: Settings, clock: Clock | None = None) -> Store:
    """Open a store. With `clock`, that clock stands in for the store's own."""
    make: Any = store_class(connection, settings)
    store: Store = make(connection, settings, clock)
    return store
