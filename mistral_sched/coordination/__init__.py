"""Who is alive."""

from __future__ import annotations

import logging
from collections.abc import Callable

from mistral_sched import plugins
from mistral_sched.config.settings import Settings
from mistral_sched.coordination.base import Coordinator
from mistral_sched.coordination.heartbeats import HeartbeatCoordinator
from mistral_sched.coordination.session_locks import SessionLockCoordinator
from mistral_sched.errors import ConfigError
from mistral_sched.stores.base import Store

LOG = logging.getLogger(__name__)


def open_coordinator(
    store: Store, settings: Settings, warn: Callable[[str], None] = LOG.warning
) -> Coordinator:
    name = settings.coordinator or (settings.backend_url and "tooz")
    try:
        make = plugins.load("coordinator", name) if name else from_store
        return make(store, settings)
    except ConfigError as error:
        if settings.coordinator:
            raise
        advice = f"{error}. If backend_url is not for the scheduler, set coordinator = store"
        if not settings.in_mistral:
            raise ConfigError(advice) from None
        # Installers set backend_url for a Mistral that never reads it, and so lacks its client.
        warn(f"Engines coordinate through the store instead: {advice}")
        return from_store(store, settings)


def from_store(store: Store, settings: Settings) -> Coordinator:
    """The best that the store can do by itself."""
    if settings.session_locks and store.session_locks:
        return SessionLockCoordinator(settings, store.session_locks)
    return HeartbeatCoordinator(settings)
