"""What a scheduler lends to the engine that runs its jobs."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from mistral_sched.attempts.keeping import Keeping
from mistral_sched.calls.invocation import Invoker
from mistral_sched.config.settings import Settings
from mistral_sched.listeners import Listeners
from mistral_sched.stores.base import Store

if TYPE_CHECKING:
    import asyncio

    from mistral_sched.scheduler import Scheduler


class Runtime(NamedTuple):
    scheduler: Scheduler
    store: Store
    settings: Settings
    invoker: Invoker
    listeners: Listeners
    left_unowned: Callable[[Collection[str]], None]
    """Tells the engines that these queues have jobs with no owner."""
    keeping: Keeping
    note_ended: Callable[[], None]
    """Tells those who wait for results that a job which leaves a record has ended."""
    session_provider: Callable[[], Any] | None = None
    host_loop: asyncio.AbstractEventLoop | None = None
    """The event loop from which an async scheduler was started."""
