"""What a scheduler needs of a store.

Methods speak in batches, return within a bound, and raise `StoreUnavailable` otherwise. Those
that change existing jobs pass over a job that somebody else has locked, instead of waiting.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypedDict

from mistral_sched.clock import StoreClock
from mistral_sched.job import State, StoredJob
from mistral_sched.records import Capture, Failure, NewJob, Node, Roster, Timer
from mistral_sched.stores.lines import Hint, HintLine, LockLine

Session = Any
"""The caller's transaction, in whatever form the store can join."""


class Filters(TypedDict, total=False):
    key: str | None
    processing: bool


class JobTable(abc.ABC):
    """Where one kind of scheduler writes its jobs, and what it does with those it captured.

    A write to a capture checks the token, and reports which jobs it changed.
    """

    @abc.abstractmethod
    def insert(self, jobs: Sequence[NewJob]) -> None:
        """Store all of the jobs durably, or none."""

    @abc.abstractmethod
    def insert_in(
        self, session: Session, jobs: Sequence[NewJob], after_commit: Callable[[], None]
    ) -> None:
        """Write the jobs in the caller's transaction.

        `after_commit` is a hint: it may also be called when the jobs did not survive.
        """

    @abc.abstractmethod
    def renew(self, captures: Sequence[Capture]) -> set[str]:
        """Push back the captures' expiry."""

    @abc.abstractmethod
    def complete(self, captures: Sequence[Capture]) -> set[str]:
        """Remove the jobs."""

    @abc.abstractmethod
    def complete_in(self, session: Session, capture: Capture) -> bool:
        """Remove the job in the caller's transaction."""

    @abc.abstractmethod
    def fail(self, capture: Capture, failure: Failure) -> bool:
        """Keep the job as failed."""

    @abc.abstractmethod
    def release(self, captures: Sequence[Capture], *, started: bool) -> set[str]:
        """Make the jobs wait again. An attempt that never started is not counted."""

    @abc.abstractmethod
    def still_held(self, captures: Sequence[Capture]) -> set[str]:
        """The captures that are valid. This tells a job that was locked from one that is lost."""


class LegacyTable(JobTable):
    """The legacy scheduler's table, and the way for jobs in and out of it."""

    @abc.abstractmethod
    def capture_due(self, limit: int) -> list[Capture]:
        """Set `processing` on the jobs that are due, oldest first."""

    @abc.abstractmethod
    def hand_over(self, owner: str, limit: int) -> list[Timer]:
        """Move waiting jobs from here to a work-stealing engine."""

    @abc.abstractmethod
    def take_over(self, within: float, limit: int) -> int:
        """Move here the jobs due within so many seconds that no work-stealing engine keeps."""

    @abc.abstractmethod
    def hung(self, older_than: float, limit: int) -> list[StoredJob]:
        """The jobs in `processing` that nobody has touched for so many seconds."""

    @abc.abstractmethod
    def release_hung(self, older_than: float, ids: Collection[str] | None = None) -> int:
        """Clear `processing` on the hung jobs, or on those of them that are named."""


class Registry(abc.ABC):
    """The engines that may own jobs. An owner that is not listed here is dead."""

    @abc.abstractmethod
    def register(self, node_id: str, name: str, coordinator: str | None = None) -> None:
        """Add an engine. Doing so twice is harmless."""

    @abc.abstractmethod
    def heartbeat(self, node_id: str, *, stopping: bool, soon: float) -> Roster:
        """Touch the engine's entry, if it has one, and look `soon` seconds ahead for work.

        A stopping engine keeps its captures, but its waiting jobs count as unowned.
        """

    @abc.abstractmethod
    def evict(self, node: Node) -> bool:
        """Remove a dead engine, unless it has had a heartbeat since `node` was read."""

    @abc.abstractmethod
    def unregister(self, node_id: str) -> None:
        """Remove an engine that has stopped."""


class Store(JobTable):
    """The work-stealing scheduler's jobs. Reads for users cover the legacy table too."""

    clock: StoreClock
    registry: Registry
    legacy: LegacyTable
    hint_line: Callable[[], HintLine] | None = None
    """Makes a line that receives what is passed to `announce`, if the store can pass it on."""
    lock_line: Callable[[], LockLine] | None = None

    # For engines.

    @abc.abstractmethod
    def capture(self, owner: str, ids: Sequence[str], ahead: float) -> list[Capture]:
        """Capture those of the owner's jobs that are due within `ahead` seconds.

        A job that the owner has captured already is returned with the same token, so that a
        call whose reply was lost can be repeated.
        """

    @abc.abstractmethod
    def owned(self, owner: str, ids: Sequence[str]) -> list[Timer]:
        """Which of these jobs the owner has."""

    @abc.abstractmethod
    def read_ahead(self, owner: str, after: Timer, until: float, limit: int) -> list[Timer]:
        """The owner's jobs that sort after a timer and are due by `until`, in order."""

    @abc.abstractmethod
    def adopt(self, owner: str, since: float, until: float, limit: int) -> list[Timer]:
        """Take the first jobs due in a span that have no live owner. A capture counts a crash."""

    @abc.abstractmethod
    def give_up(self, owner: str, ids: Sequence[str]) -> set[str]:
        """Leave those of the owner's jobs that are waiting with no owner."""

    @abc.abstractmethod
    def steal(self, owner: str, expiry: float, overdue: float, limit: int) -> list[Timer]:
        """Take others' captures older than `expiry`, and waiting jobs later than `overdue`."""

    @abc.abstractmethod
    def revive(self, owner: str, skip: Collection[str], limit: int) -> list[Timer]:
        """Take jobs that failed as unloadable, except calls of the functions in `skip`."""

    @abc.abstractmethod
    def purge(self, older_than: float, limit: int) -> int:
        """Remove jobs that failed more than so many seconds ago."""

    @abc.abstractmethod
    def announce(self, hint: Hint) -> None:
        """Pass a hint to the engines, if this store can. Never raises."""

    # For users.

    @abc.abstractmethod
    def exists(self, filters: Filters, session: Session | None) -> bool:
        """Whether a job that has not failed matches, now or once `session` commits."""

    @abc.abstractmethod
    def get(self, job_id: str) -> StoredJob | None: ...

    @abc.abstractmethod
    def find(self, state: State | None, key: str | None, limit: int) -> list[StoredJob]:
        """Jobs in due order. None matches everything."""

    @abc.abstractmethod
    def retry(self, job_id: str) -> bool:
        """Make a failed job due now, with no owner."""

    @abc.abstractmethod
    def close(self) -> None:
        """Drop idle connections. The store stays usable."""
