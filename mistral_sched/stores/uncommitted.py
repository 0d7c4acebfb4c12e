"""Finds the transactions that a job wrote jobs in, and left open."""

from __future__ import annotations

import contextlib
import inspect
from contextvars import ContextVar
from typing import Any

_sessions: ContextVar[dict[Any, Any] | None] = ContextVar("mistral_sched.sessions", default=None)


def watch() -> None:
    """Begin to keep track in the current context, which must be one job's own."""
    _sessions.set({})


def note(transaction: Any, session: Any) -> None:
    """`transaction` has `is_active`, and `session` has `rollback()`."""
    sessions = _sessions.get()
    if sessions is not None and transaction not in sessions:
        for ended in [known for known in list(sessions) if not known.is_active]:
            sessions.pop(ended, None)
        sessions[transaction] = session


def left_open() -> list[Any]:
    """The sessions whose transactions were noted and have not ended."""
    sessions = _sessions.get()
    return [session for known, session in sessions.items() if known.is_active] if sessions else []


def roll_back(sessions: list[Any]) -> None:
    for session in sessions:
        with contextlib.suppress(Exception):  # a broken connection holds no locks
            if inspect.iscoroutine(rollback := session.rollback()):
                rollback.close()  # it needs its event loop, so its own pool must end it


async def aroll_back(sessions: list[Any]) -> None:
    for session in sessions:
        with contextlib.suppress(Exception):
            if inspect.isawaitable(rollback := session.rollback()):
                await rollback
