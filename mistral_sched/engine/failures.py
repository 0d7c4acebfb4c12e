"""Tells the log, the listeners and those who wait of failures that are in the store."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mistral_sched import views
from mistral_sched.calls.exceptions import PackedException, class_name
from mistral_sched.calls.tracebacks import headline
from mistral_sched.engine.attempt import Attempt
from mistral_sched.engine.log_filter import mark
from mistral_sched.errors import SchedulerError
from mistral_sched.records import Job
from mistral_sched.rules import outcomes
from mistral_sched.stores import schedules

if TYPE_CHECKING:
    from mistral_sched.engine.engine import Engine

LOG = logging.getLogger(__name__)

_RETRIED = "will be retried"


def report(engine: Engine, failed: Sequence[Attempt]) -> None:
    unloadable_runs, awaited = set(), False
    for attempt in failed:
        job, outcome, failure = attempt.job, attempt.outcome, attempt.outcome.failure
        assert failure is not None
        assert attempt.edit is not None
        if outcome.ending == "crashed":
            log(attempt, logging.WARNING, "will be delivered again")
        elif outcome.ending == "retry" and job.expires_at and outcomes.is_too_late(job, failure):
            log(attempt, logging.ERROR, "failed, with no time left to retry")
        elif outcome.ending == "retry":
            log(attempt, logging.WARNING, _RETRIED)
        elif outcome.is_final:
            log(attempt, logging.ERROR, "failed")
            awaited |= bool(outcomes.keep_for(attempt.options, engine.settings))
            if engine.listeners.listeners and not job.tick and outcomes.is_new_error(job, outcome):
                engine.listeners.failed(views.stored_job(attempt.edit.job_after), attempt.cause())
        if failure.unloadable and job.schedule is not None and not job.tick:
            unloadable_runs.add(job.func_name)
    if awaited:
        engine.scheduler.results.note_ended(failed=True)
    for func_name in unloadable_runs:
        _drop_missed_runs(engine, func_name)


def report_parent(engine: Engine, job: Job, cause: Exception) -> None:
    """A child has made the job fail, so it has no attempt."""
    if engine.throttle.allows(LOG, logging.ERROR, f"jobs of {job.func_name!r} failed, by a child"):
        LOG.error(
            "Job %s (%r) failed: %s",
            *(job.id, job.func_name, job.error),
            exc_info=cause,
            extra={"mistral_sched": (job, class_name(type(cause)))},
        )
    engine.listeners.failed(views.stored_job(job), cause)
    engine.scheduler.results.note_ended(failed=True)
    with contextlib.suppress(SchedulerError):  # only people read a last run
        record = outcomes.summary(job, "failed", engine.clock.earliest(), engine.settings)
        schedules.note_last_run(engine.store, job, record, job.error)


def _drop_missed_runs(engine: Engine, func_name: str) -> None:
    """A peer that has the code revives the runs at its next poll, so it is given two."""
    polls = 2 * (engine.settings.fixed_delay + engine.settings.random_delay)
    with contextlib.suppress(SchedulerError):  # an engine looks again before it revives any
        has_peers = len(engine.store.nodes()) > 1
        schedules.drop_missed_runs(engine.store, func_name, polls if has_peers else 0)


def log(attempt: Attempt, level: int, fate: str) -> None:
    """Error trackers group by the exception, so even a failure that raised none is given one."""
    if not LOG.isEnabledFor(level):
        return
    job, failure, cause = attempt.job, attempt.outcome.failure, attempt.cause()
    assert failure is not None
    about = f"jobs of {job.func_name!r} {fate}, with {class_name(type(cause))}"
    if not attempt.engine.throttle.allows(LOG, level, about, _raised_at(cause)):
        return
    if failure.retry_at is not None and fate == _RETRIED:
        fate += f" in {max(failure.retry_at - attempt.engine.clock.latest(), 0):.3g} s"
    if job.context is not None and attempt.engine.invoker.context is not None:
        cause = PackedException.of(cause).unpack()  # a tracker would send its frames' secrets
    has_traceback = attempt.exception is not None  # the handler adds it
    LOG.log(
        level,
        "Job %s (%r) %s: %s",
        *(job.id, job.func_name, fate, headline(failure.error) if has_traceback else failure.error),
        exc_info=(type(cause), cause, cause.__traceback__),
        extra={"mistral_sched": (job, failure.error if has_traceback else class_name(type(cause)))},
    )


def _raised_at(error: BaseException) -> tuple[str, int] | None:
    step = error.__traceback__
    while step and step.tb_next:
        step = step.tb_next
    return step and (step.tb_frame.f_code.co_filename, step.tb_lineno)


def _fill_in(record: logging.LogRecord) -> bool:
    """Unlike the exception itself, its stored text is bounded and can be encoded."""
    if ours := vars(record).pop("mistral_sched", None):
        job, record.exc_text = ours
        mark(record, job)
    return True


LOG.addFilter(_fill_in)
