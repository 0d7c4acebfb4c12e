"""Turns users' jobs into those to store: checked, encoded, and timed by the store's clock."""

from __future__ import annotations

import math
from collections.abc import Callable
from datetime import datetime, timedelta

from mistral_sched.calls.encoding import Encoder, check_key, due_time
from mistral_sched.clock import StoreClock
from mistral_sched.controls import Controls, controls_of
from mistral_sched.errors import InvalidJob
from mistral_sched.job import SchedulerJob
from mistral_sched.listeners import Listeners
from mistral_sched.records import NewJob, new_ids

_CLOCK_SYNC_AGE = 5.0


class Preparer:
    def __init__(
        self, clock: StoreClock, encoder: Encoder, check_controls: Callable[[Controls], None]
    ) -> None:
        self._clock = clock
        self._encoder = encoder
        self._check_controls = check_controls

    def prepare(
        self, jobs: list[SchedulerJob], listeners: Listeners, *, clock_is_kept: bool = False
    ) -> list[NewJob]:
        """Where heartbeats keep the clock, a job's successor need not wait for a reading."""
        clock, encode = self._clock, self._encoder.encode
        called_at = clock.local.monotonic()
        context = self._encoder.save_context(listeners.headers())
        calls, new = [], []
        try:
            for job in jobs:
                calls.append(encode(job, context))
            clock.sync(math.inf if clock_is_kept else _CLOCK_SYNC_AGE)
            # Delays count from the call, not from whenever connecting and encoding were done.
            elapsed = clock.local.monotonic() - called_at
            earliest, latest = clock.earliest() - elapsed, clock.latest() - elapsed
            for job_id, job, call in zip(new_ids(len(jobs)), jobs, calls, strict=True):
                key = check_key(job.key)
                if controls := controls_of(job, key):
                    self._check_controls(controls)
                run_at = due_time(job, earliest, latest)
                new.append(NewJob(job_id, run_at, key, call, None, None, controls))
        except InvalidJob as error:
            all_encoded = len(calls) == len(jobs)
            error.index = len(new) if all_encoded else len(calls)
            raise
        return new

    def due_time(self, run_after: float | timedelta | None, run_at: datetime | None) -> float:
        if (run_after is None) == (run_at is None):
            raise InvalidJob("give either run_after or run_at")
        self._clock.sync(_CLOCK_SYNC_AGE)
        when = SchedulerJob(0 if run_after is None else run_after, run_at=run_at)
        return due_time(when, self._clock.earliest(), self._clock.latest())
