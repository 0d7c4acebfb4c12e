"""Hints tell other processes to look in the store now, and not at their next heartbeat."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

from mistral_sched.config.settings import Settings
from mistral_sched.records import Job, State
from mistral_sched.stores.base import Store
from mistral_sched.stores.sessions import NEW_FOR, Hint, Notifications, SessionLoop

LOG = logging.getLogger(__name__)

SEEN_BY_HEARTBEATS = {Hint.HELD, Hint.EXPIRING}
"""NODES brings on a heartbeat, which says whether their searches would find anything."""


def due_soon(store: Store, settings: Settings, jobs: Sequence[Job]) -> list[Job]:
    """Heartbeats find the others in good time."""
    soon = store.clock.latest() + settings.look_ahead
    return [job for job in jobs if job.run_at <= soon]


def announce_jobs(store: Store, settings: Settings, jobs: Sequence[Job]) -> None:
    """Tell the engines of stored jobs that this process will not start."""
    now = store.clock.latest()
    for hint in filter(None, {_hint_for(job, now) for job in due_soon(store, settings, jobs)}):
        store.notifier.send(hint)
    soon = now + settings.look_ahead
    for job in jobs:
        if job.expires_at is not None and job.expires_at <= soon:
            store.notifier.send(Hint.EXPIRING)
            break


def _hint_for(job: Job, now: float) -> Hint | None:
    if job.state is not State.READY:
        return Hint.HELD if job.state is State.HELD_UNTIL_DUE else None
    if job.run_at > now:
        return Hint.DUE_SOON
    return Hint.ARRIVED if job.run_at >= now - NEW_FOR else Hint.JOBS


class HintReceiver(SessionLoop[Notifications]):
    def __init__(
        self, listen: Callable[[], Notifications], on_hint: Callable[[Hint], None]
    ) -> None:
        super().__init__(listen)
        self.works = False
        """Whether hints are known to arrive. Through a pooler they do not."""
        self._on_hint = on_hint

    def use(self, session: Notifications) -> float | None:
        if not self.works and not session.usable():
            LOG.info("Notifications cannot reach this engine; its heartbeats will find new jobs")
            self.finish()
            return None
        self.works = True
        hints = session.receive()
        if Hint.NODES in hints:
            hints = hints - SEEN_BY_HEARTBEATS
        for hint in hints:
            self._on_hint(hint)
        return 0

    def session_closed(self, *, lost: bool) -> None:
        self.works = False
