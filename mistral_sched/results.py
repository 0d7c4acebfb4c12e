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
from mistral_sched.errors import InvalidJob, JobCancelled, JobFailed, JobNotFound, SchedulerError
from mistral_sched.forking import ForkAware
from mistral_sched.job import StoredJob
from mistral_sched.loop import Loop
from mistral_sched.records import FAILED
from mistral_sched.stores.base import Store
from mistral_sched.stores.queries import Lookup
from mistral_sched.stores.sessions import Hint
from mistral_sched.views import get_job, value_in

_MIN_PAUSE, _MAX_PAUSE = 0.01, 0.5
_POLL = 0.5
"""For a hint that is lost, or a store with none."""
_MIN_GAP = 0.02
_LINGER = 30.0
_LONGEST_WAIT = 3600.0


class Results(ForkAware):
    """One statement checks every awaited job. The threads stop when nobody has waited lately."""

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
        if record.outcome == "cancelled":
            raise JobCancelled(f"job {job_id} was cancelled")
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
            if not self._loops:
                self._loops = [_Checker(self._check)]
                if listen := self._store.notifier.listen:
                    self._loops.append(HintReceiver(listen, self._on_hint))
                for loop in self._loops:
                    loop.start()
        future.add_done_callback(self._waiters.pop)
        self._wake()
        return future

    def note_ended(self) -> None:
        """Tell those who wait, in any process, that a job which leaves a record has ended."""
        self._wake()
        self._store.notifier.send(Hint.ENDED)

    def stop_if_idle(self) -> None:
        with self._lock:
            while self._loops and not self._waiters:
                self._loops.pop().stop()

    def _on_hint(self, hint: Hint) -> None:
        if hint is Hint.ENDED:
            self._wake()

    def _wake(self) -> None:
        for checker in self._loops[:1]:  # a slice, since another thread may empty the list
            checker.wake()

    def _check(self) -> None:
        if not (waiters := self._waiters.copy()):
            if time.monotonic() > self._needed_at + _LINGER:
                self.stop_if_idle()
            return
        self._needed_at = time.monotonic()
        with contextlib.suppress(SchedulerError):  # a waiter outlasts an outage, to its timeout
            jobs = self._store.get(set(waiters.values()))
            unended = {job.id for job in jobs if job.state not in FAILED}
            for future in (future for future in waiters if waiters[future] not in unended):
                with contextlib.suppress(InvalidStateError):  # it has just been cancelled
                    future.set_result(None)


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


def raise_if_cancelled(store: Store, job_id: str) -> None:
    """For a job that is gone. Only its record, if it left one, tells how it ended."""
    records = store.history(Lookup(storable(job_id)), 1)
    if records and records[0].outcome == "cancelled":
        raise JobCancelled(f"job {job_id} was cancelled")


def _time_left(job: StoredJob, began: float, timeout: float | None) -> float:
    """Raises if more waiting is of no use."""
    if job.state == "failed":
        raise JobFailed(job.id, job.error or "")
    left = math.inf if timeout is None else began + timeout - time.monotonic()
    if not left > 0:
        raise TimeoutError(f"job {job.id} is still {job.state} after {timeout:g} s")
    return left
