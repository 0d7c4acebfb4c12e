"""Who is alive."""

from __future__ import annotations

from mistral_sched import plugins
from mistral_sched.coordination.base import Coordinator
from mistral_sched.coordination.heartbeats import HeartbeatCoordinator
from mistral_sched.coordination.session_locks import SessionLockCoordinator
from mistral_sched.settings import Settings
from mistral_sched.stores.base import Store


def open_coordinator(store: Store, settings: Settings) -> Coordinator:
    name = settings.coordinator or (settings.backend_url and "tooz")
    make = plugins.load("coordinator", name) if name else from_store
    return make(store, settings)


def from_store(store: Store, settings: Settings) -> Coordinator:
    """The best that the store can do by itself."""
    if settings.session_locks and store.lock_line:
        return SessionLockCoordinator(settings, store.lock_line)
    return HeartbeatCoordinator(settings)
