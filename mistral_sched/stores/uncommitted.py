"""Finds the transactions that a job wrote jobs in, and left open."""

from __future__ import annotations

import contextlib
import inspect
from contextvars import ContextVar
from typing import Any, Protocol


class Watched(Protocol):
    sessions: dict[Any, Any] | None
    """By transaction, once the job has written in one."""


running: ContextVar[Any] = ContextVar("mistral_sched.running", default=None)
"""The `Watched` state of the job that runs in this context, if any."""


def note(transaction: Any, session: Any) -> None:
    """`transaction` has `is_active`, and `session` has `rollback()`."""
    if (job := running.get()) is not None:
        sessions = job.sessions = job.sessions or {}
        if transaction not in sessions:
            for ended in [known for known in list(sessions) if not known.is_active]:
                sessions.pop(ended, None)
            sessions[transaction] = session


def left_open(job: Watched) -> list[Any]:
    """The sessions whose transactions were noted and have not ended."""
    return [session for known, session in (job.sessions or {}).items() if known.is_active]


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
