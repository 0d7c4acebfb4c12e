"""Keeps code from acting on the store while it is imported only to be looked at."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from contextvars import ContextVar

from mistral_sched.errors import ConfigError

SCHEDULES = ("add_recurring", "remove_recurring")
"""What a program does at each start, and so may do as it is imported."""

_guard: ContextVar[tuple[str, Collection[str]] | None] = ContextVar("guard", default=None)


@contextlib.contextmanager
def guarded(reason: str, skip: Collection[str] = ()) -> Iterator[None]:
    """In this thread, a scheduler's methods in `skip` do nothing, and its other writes raise."""
    token = _guard.set((reason, skip))
    try:
        yield
    finally:
        _guard.reset(token)


def check(method: str = "") -> bool:
    """Call this before a write. Return whether to go on with it."""
    if (guard := _guard.get()) is None:
        return True
    if method not in guard[1]:
        raise ConfigError(guard[0])
    return False
