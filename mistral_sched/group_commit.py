"""Lets concurrent writes, such as `schedule()` calls, share a commit."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from mistral_sched.errors import InvalidJob, SchedulerError, StoreUnavailable

T = TypeVar("T")
Insert = Callable[[Sequence[T]], object]


class _Batch(Generic[T]):
    def __init__(self) -> None:
        self.items: list[T] = []
        self.unfinished = threading.Lock()  # an Event costs many times more to make
        self.unfinished.acquire()
        self.error: BaseException | None = None


class GroupCommit(Generic[T]):
    """While one write is under way, later callers gather, and the first of them writes for all.

    Nobody waits for company: a lone caller writes at once.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._writing = threading.Lock()
        self._gathering: _Batch[T] | None = None

    def write(self, item: T, insert: Insert[T]) -> None:
        """Return once `insert` has stored the item, in this thread or in another caller's."""
        if self._writing.locked() or self._gathering:
            self._write_with_others(item, insert)
        else:
            with self._writing:
                insert([item])

    def _write_with_others(self, item: T, insert: Insert[T]) -> None:
        with self._lock:
            leads = self._gathering is None
            batch = self._gathering = self._gathering or _Batch()
            batch.items.append(item)
        if leads:
            self._lead(batch, insert)
        else:
            with batch.unfinished:
                pass

        if batch.error is None:
            return
        if isinstance(batch.error, InvalidJob) and len(batch.items) > 1:
            insert([item])  # nothing was stored, and the fault may be another caller's
        elif leads:
            raise batch.error
        elif isinstance(batch.error, SchedulerError):
            raise copy.copy(batch.error)
        else:
            raise StoreUnavailable("the write was interrupted in another thread") from batch.error

    def _lead(self, batch: _Batch[T], insert: Insert[T]) -> None:
        try:
            with self._writing:
                self._close(batch)
                insert(batch.items)
        except BaseException as error:
            batch.error = error
            if not isinstance(error, SchedulerError):
                self._close(batch)
                raise
        finally:
            batch.unfinished.release()

    def _close(self, batch: _Batch[T]) -> None:
        with self._lock:
            if self._gathering is batch:
                self._gathering = None
