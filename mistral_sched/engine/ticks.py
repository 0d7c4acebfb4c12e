"""The attempt of a schedule: it inserts a run, and moves its own due time."""

from __future__ import annotations

import contextlib
import logging
from typing import TYPE_CHECKING

from mistral_sched.calls import envelope
from mistral_sched.controls import Controls
from mistral_sched.engine.outcome import TICKED, UNSTARTED, Outcome
from mistral_sched.errors import SchedulerError
from mistral_sched.records import Call, Capture, Failure, NewJob
from mistral_sched.recurrence import MISSED_AFTER
from mistral_sched.stores import last_runs, pauses
from mistral_sched.stores.recurring import run_of

if TYPE_CHECKING:
    from mistral_sched.engine.engine import Engine

LOG = logging.getLogger(__name__)

_RETRY = 0.2


def tick(engine: Engine, capture: Capture, call: Call, controls: Controls) -> Outcome:
    """The write is fenced, so each tick makes one run."""
    store = engine.store
    try:
        next_at, run = _plan(capture.run_at, call, controls, store.clock.earliest())
    except (ValueError, TypeError, ArithmeticError) as error:
        return Outcome.of(Failure(str(error), started=False, unloadable=True))
    try:
        if pauses.is_paused(store, pauses.SCHEDULE, capture.id):
            run = None
        if run:
            last_runs.expect(store, capture.id, run)
        ticked = store.schedules.tick(capture, next_at, run)
    except SchedulerError as error:
        LOG.warning("A tick of the schedule %s will be tried again: %s", capture.id, error)
        ticked = False
    queues = {controls.queue, run.line if run else controls.queue}
    if ticked and run and run.keyed and run.key is not None:
        with contextlib.suppress(SchedulerError):  # the next heartbeat will find the key
            queues |= store.keys.settle([run.key]).queues
    engine.left_unowned(queues)
    if not ticked:
        store.clock.local.sleep(_RETRY)
    return TICKED if ticked else UNSTARTED


def _plan(due: float, call: Call, controls: Controls, now: float) -> tuple[float, NewJob | None]:
    """The next tick's time, and the run to insert, if any."""
    recurrence = controls.recurrence
    assert recurrence is not None
    next_at = recurrence.next_after(now, due)
    missed = now >= min(due + MISSED_AFTER, recurrence.next_after(due, due))
    if missed and not recurrence.catch_up:
        return next_at, None
    return next_at, named_run(call, controls, due)


def named_run(call: Call, controls: Controls, due: float) -> NewJob:
    """A run that names its schedule in a header, which an engine of any version can run."""
    assert controls.recurrence is not None
    context = envelope.with_header(call.context, envelope.SCHEDULE_HEADER, controls.recurrence.name)
    return run_of(call._replace(context=context), controls, due)
