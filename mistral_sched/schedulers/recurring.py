"""Recurring jobs. A schedule is a job whose work is to insert a run, and move itself on."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import reprlib
from collections.abc import Callable, Collection
from datetime import timedelta, tzinfo

from mistral_sched.controls import MIN_EVERY, PLAIN, Controls, controls_of, seconds
from mistral_sched.cron import FIVE_FIELDS, respell
from mistral_sched.encoding import Encoder, check_key
from mistral_sched.errors import InvalidJob, SchedulerError
from mistral_sched.executors.run import Outcome
from mistral_sched.job import SchedulerJob
from mistral_sched.records import SCHEDULE_PREFIX, Capture, Failure, NewJob, new_ids
from mistral_sched.recurrence import Recurrence, is_ambiguous
from mistral_sched.stores.base import Store
from mistral_sched.zones import zone_name

LOG = logging.getLogger(__name__)

_MAX_NAME_LENGTH = 200
_RETRY = 0.2
_MISSED_AFTER = 60.0
"""A tick is missed once it is this late, or once the next is due."""


class Recurring:
    def __init__(
        self, store: Store, encoder: Encoder, left_unowned: Callable[[Collection[str]], None]
    ) -> None:
        self._store = store
        self._encoder = encoder
        self._left_unowned = left_unowned

    def prepare(
        self,
        name: str,
        job: SchedulerJob,
        *,
        cron: str | None,
        every: float | timedelta | None,
        timezone: str | tzinfo,
        catch_up: bool,
    ) -> NewJob:
        job_id, call = schedule_id(name), self._encoder.encode(job, None)
        if job.run_after or job.run_at is not None:
            raise InvalidJob("a recurring job is timed by cron or every; drop run_after and run_at")
        if (cron is None) == (every is None):
            raise InvalidJob("give either cron or every")
        if type(catch_up) is not bool:
            raise InvalidJob(f"catch_up must be True or False, not {reprlib.repr(catch_up)}")
        interval = None if every is None else seconds("every", every, least=MIN_EVERY)
        cron = None if cron is None else respell(cron)
        recurrence = Recurrence(name, cron, interval, zone_name(timezone), catch_up)
        if cron is not None and is_ambiguous(cron):
            self._refuse_unless_stored(recurrence)
        key = check_key(job.key)
        controls = (controls_of(job, key) or PLAIN)._replace(key=key, recurrence=recurrence)
        self._store.clock.sync(0)
        now = self._store.clock.latest()
        return NewJob(job_id, recurrence.next_after(now, now), None, call, controls=controls)

    def _refuse_unless_stored(self, wanted: Recurrence) -> None:
        """Six fields were once accepted, and a service adds its schedules again at each start."""
        problem = (
            f"cron {reprlib.repr(wanted.cron)} is ambiguous: of six fields, some programs read the "
            "first as seconds, and others the last as seconds or as the year. "
            f"{FIVE_FIELDS}; for less than a minute, use every"
        )
        if not any(
            (stored.name, stored.cron, stored.timezone)
            == (wanted.name, wanted.cron, wanted.timezone)
            for stored in self._store.schedules.all()
        ):
            raise InvalidJob(problem)
        LOG.warning("The schedule %r goes on with seconds first, but its %s", wanted.name, problem)

    def tick(self, capture: Capture, controls: Controls) -> Outcome | Failure:
        """Fire a captured schedule. The write is fenced, so each tick makes one run."""
        try:
            next_at, run = self._plan(capture, controls)
        except (InvalidJob, TypeError, ArithmeticError) as error:
            LOG.error("The schedule %s cannot tick on this engine: %s", capture.id, error)
            return Failure(str(error), started=False, unloadable=True)
        try:
            ticked = self._store.schedules.tick(capture, next_at, run)
        except SchedulerError as error:
            LOG.warning("A tick of the schedule %s will be tried again: %s", capture.id, error)
            ticked = False
        queues = {controls.queue}
        if ticked and run and run.keyed and run.key is not None:
            with contextlib.suppress(SchedulerError):  # the next heartbeat will find the key
                queues |= self._store.keys.settle([run.key]).queues
        self._left_unowned(queues)
        if not ticked:
            self._store.clock.local.sleep(_RETRY)
        return Outcome.TICKED if ticked else Outcome.UNSTARTED

    def _plan(self, capture: Capture, controls: Controls) -> tuple[float, NewJob | None]:
        recurrence, due = controls.recurrence, capture.run_at
        assert recurrence is not None
        now = self._store.clock.earliest()
        next_at = recurrence.next_after(now, due)
        missed = now >= min(due + _MISSED_AFTER, recurrence.next_after(due, due))
        if missed and not recurrence.catch_up:
            return next_at, None
        each = controls._replace(recurrence=None)
        run = NewJob(new_ids(1)[0], due, each.key, capture.call)
        run.controls = each if each.in_use() else None
        return next_at, run


def schedule_id(name: object) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
        raise InvalidJob(
            f"name must be 1 to {_MAX_NAME_LENGTH} printable characters, not {reprlib.repr(name)}"
        )
    return (SCHEDULE_PREFIX + hashlib.sha256(name.encode()).hexdigest())[:36]
