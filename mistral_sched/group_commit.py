"""Lets concurrent `schedule()` calls share a commit."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Sequence

from mistral_sched.errors import InvalidJob, SchedulerError, StoreUnavailable
from mistral_sched.records import Job

Insert = Callable[[Sequence[Job]], object]


class _Batch:
    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.unfinished = threading.Lock()  # an Event costs many times more to make
        self.unfinished.acquire()
        self.error: BaseException | None = None


class GroupCommit:
    """While one write is under way, later callers gather, and the first of them writes for all.

    Nobody waits for company: a lone caller writes at once.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._writing = threading.Lock()
        self._gathering: _Batch | None = None

    def write(self, job: Job, insert: Insert) -> None:
        """Return once `insert` has stored the job, in this thread or in another caller's."""
        if self._writing.locked() or self._gathering:
            self._write_with_others(job, insert)
        else:
            with self._writing:
                insert([job])

    def _write_with_others(self, job: Job, insert: Insert) -> None:
        with self._lock:
            leads = self._gathering is None
            batch = self._gathering = self._gathering or _Batch()
            batch.jobs.append(job)
        if leads:
            self._lead(batch, insert)
        else:
            with batch.unfinished:
                pass

        if batch.error is None:
            return
        if isinstance(batch.error, InvalidJob) and len(batch.jobs) > 1:
            insert([job])  # nothing was stored, and the fault may be another caller's
        elif leads:
            raise batch.error
        elif isinstance(batch.error, SchedulerError):
            raise copy.copy(batch.error)
        else:
            raise StoreUnavailable("the write was interrupted in another thread") from batch.error

    def _lead(self, batch: _Batch, insert: Insert) -> None:
        try:
            with self._writing:
                self._close(batch)
                insert(batch.jobs)
        except BaseException as error:
            batch.error = error
            if not isinstance(error, SchedulerError):
                self._close(batch)
                raise
        finally:
            batch.unfinished.release()

    def _close(self, batch: _Batch) -> None:
        with self._lock:
            if self._gathering is batch:
                self._gathering = None
