"""Waits for jobs to end, and reads what became of them."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, InvalidStateError
from typing import Any

from mistral_sched.calls.encoding import storable
from mistral_sched.calls.invocation import Invoker
from mistral_sched.engine.hints import HintReceiver
from mistral_sched.errors import (
    InvalidJob,
    JobCancelled,
    JobExpired,
    JobFailed,
    JobNotFound,
    SchedulerError,
)
from mistral_sched.forking import ForkAware
from mistral_sched.job import StoredJob
from mistral_sched.loop import Loop
from mistral_sched.records import FAILED, Finished
from mistral_sched.stores.base import Store
from mistral_sched.stores.queries import Lookup
from mistral_sched.stores.sessions import Hint
from mistral_sched.views import get_job, value_in

_MIN_PAUSE, _MAX_PAUSE = 0.01, 0.5
_POLL = 0.5
"""For a hint that is lost, or a store with none."""
_MIN_GAP = 0.02
_FEW = 100
"""So many awaited jobs are simply read, at every check."""
_READ_A_SECOND = 2000
"""More of them are all read so much less often."""
_WRITTEN_WITHIN = 0.1
_LINGER = 30.0
_LONGEST_WAIT = 3600.0


class Results(ForkAware):
    """One thread checks for all who wait. The threads stop when nobody has waited lately."""

    def __init__(self, store: Store, invoker: Invoker) -> None:
        self._store = store
        self._invoker = invoker
        self._after_fork_in_child()
        self._watch_forks()

    def _after_fork_in_child(self) -> None:
        self._lock = threading.Lock()
        self._waiters: dict[Future[None], str] = {}
        self._loops: list[Loop] = []
        self._needed_at = 0.0
        self._unchecked: set[str] = set()
        self._checked_at = self._check_all_at = -math.inf

    def wait_for(self, job_id: str, timeout: float | None) -> Any:
        """See `Scheduler.result`."""
        began = time.monotonic()
        while job := get_job(self._store, job_id):
            left = _time_left(job, began, timeout)
            ended = self.watch(job_id)
            try:
                futures.wait([ended], min(left, _LONGEST_WAIT))
            finally:
                ended.cancel()
        return self._recorded(job_id)

    def _recorded(self, job_id: str) -> Any:
        """A job and its record change places in one step, so none is missed between two reads."""
        record = next(iter(self._store.history(Lookup(job_id), 1)), None)
        if record is None:
            raise JobNotFound(
                f"there is no job {job_id}, and no record of one. A job leaves a record only with "
                "keep= or finished_job_retention, and only for that long"
            )
        _raise_for(record)
        if record.error:
            raise SchedulerError(f"job {job_id} is done, but {record.error}")
        result = value_in(record.result)
        if not record.typed:
            return result
        try:
            return self._invoker.convert_result(record.func_name, result)
        except InvalidJob as reason:
            raise SchedulerError(
                f"job {job_id} is done, but its result cannot be read as it was returned: "
                f"{reason}. history() has it as JSON values"
            ) from None

    def watch(self, job_id: str) -> Future[None]:
        """A future that is set once the job is gone or has failed. Cancel it to stop watching."""
        future: Future[None] = Future()
        with self._lock:
            self._waiters[future] = job_id
            self._unchecked.add(job_id)
            if not self._loops:
                self._loops = [_Checker(self._check)]
                if listen := self._store.notifier.listen:
                    self._loops.append(HintReceiver(listen, self._on_hint))
                for loop in self._loops:
                    loop.start()
        future.add_done_callback(self._waiters.pop)
        self._wake()
        return future

    def note_ended(self, *, failed: bool = False) -> None:
        """Tell those who wait, in any process, that a job which leaves a record has ended."""
        hint = Hint.FAILED if failed else Hint.ENDED
        self._on_hint(hint)
        self._store.notifier.send(hint)

    def stop_if_idle(self) -> None:
        with self._lock:
            while self._loops and not self._waiters:
                self._loops.pop().stop()

    def _on_hint(self, hint: Hint) -> None:
        if hint is Hint.FAILED:  # it has no record
            self._check_all_at = -math.inf
        if hint in (Hint.ENDED, Hint.FAILED):
            self._wake()

    def _wake(self) -> None:
        for checker in self._loops[:1]:  # a slice, since another thread may empty the list
            checker.wake()

    def _check(self) -> None:
        with self._lock:
            waiters, new, self._unchecked = self._waiters.copy(), self._unchecked, set()
        if not waiters:
            if time.monotonic() > self._needed_at + _LINGER:
                self.stop_if_idle()
            return
        self._needed_at = time.monotonic()
        with contextlib.suppress(SchedulerError):  # a waiter outlasts an outage, to its timeout
            ended = self._ended(set(waiters.values()), new)
            for future in (future for future in waiters if waiters[future] in ended):
                with contextlib.suppress(InvalidStateError):  # it has just been cancelled
                    future.set_result(None)

    def _ended(self, awaited: set[str], new: set[str]) -> set[str]:
        """While many are awaited, the cost of a check follows the jobs that end."""
        now, since, ids = time.monotonic(), self._checked_at - _WRITTEN_WITHIN, awaited
        self._checked_at = self._store.clock.earliest()
        if now >= self._check_all_at:
            self._check_all_at = now + len(awaited) / _READ_A_SECOND
        elif (recorded := self._recorded_since(since, len(awaited))) is not None:
            ids = awaited & (recorded | new)
        return ids - {job.id for job in self._store.get(ids) if job.state not in FAILED}

    def _recorded_since(self, since: float, most: int) -> set[str] | None:
        """None if it is cheaper to read the awaited jobs, of which there are `most`."""
        limit = 10
        while most > max(limit, _FEW):
            records = self._store.history(Lookup(), limit)
            if len(records) < limit or records[-1].finished_at < since:
                return {record.id for record in records}
            limit *= 4
        return None


class _Checker(Loop):
    def __init__(self, check: Callable[[], None]) -> None:
        super().__init__("results")
        self._check = check

    def run_once(self) -> float:
        self._check()
        time.sleep(_MIN_GAP)
        return _POLL


def pause_for(job: StoredJob, began: float, timeout: float | None) -> float:
    """How long `wait` sleeps before it looks again. The pause grows with the time waited."""
    pause = min(_MIN_PAUSE + 0.3 * (time.monotonic() - began), _MAX_PAUSE)
    return min(pause, _time_left(job, began, timeout))


def raise_unless_done(store: Store, job_id: str) -> None:
    """For a job that is gone. Only its record, if it left one, tells how it ended."""
    for record in store.history(Lookup(storable(job_id)), 1):
        _raise_for(record)


def _raise_for(record: Finished) -> None:
    if record.outcome == "cancelled":
        raise JobCancelled(f"job {record.id} was cancelled")
    if record.outcome == "expired":
        raise JobExpired(f"job {record.id} has expired: it could not start within its expire_after")


def _time_left(job: StoredJob, began: float, timeout: float | None) -> float:
    """Raises if more waiting is of no use."""
    if job.state == "failed":
        raise JobFailed(job.id, job.error or "")
    left = math.inf if timeout is None else began + timeout - time.monotonic()
    if not left > 0:
        raise TimeoutError(f"job {job.id} is still {job.state} after {timeout:g} s")
    return left
