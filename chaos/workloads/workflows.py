"""Trees of workflows, up to three deep. `chaos.workflow_rules` has their rules and events.

Signals and cancels come from jobs that are stored in one write with their target. A kill cannot
lose those, so a `receive` may have no timeout, and then a missed wake-up leaves its job behind.
"""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import sqlalchemy as sa
from pydantic import BaseModel

from chaos import history
from chaos.checker import result_of
from chaos.values import describe
from chaos.workflow_rules import COMMIT, FAILED, GATHER, GO_ON, RECEIVE, RULES, TIMED_OUT
from chaos.workloads.base import new_duration, new_name, report_start
from chaos.workloads.transactional import FACTS, Transactional, application
from mistral_sched import (
    CaptureLost,
    GiveUp,
    JobFailed,
    Retry,
    Scheduler,
    SchedulerJob,
    StoreUnavailable,
    current_job,
)
from tests.support.servers import connect

if TYPE_CHECKING:
    from chaos.rigs.base import Rig

T = TypeVar("T")

_RETRY = Retry(attempts=2, delay=0.2)
_TIMEOUT = 1.0
_PARENT_SHARES = (1, 0.35, 0)
"""Of the workflows at each depth."""


class Plan(BaseModel):
    """What one workflow does. Every run of it follows the same plan."""

    name: str
    actions: list[str]
    """In order. Each is the name of its step, too."""
    seconds: float
    """How long its plain step takes."""
    timeout: float | None
    signals: list[float]
    """When each is sent, in seconds after the workflow is stored."""
    children: list[Plan]
    return_exceptions: bool
    gives_up: bool

    @property
    def fails_with_a_child(self) -> bool:
        return not self.return_exceptions and any(child.fails for child in self.children)

    @property
    def fails(self) -> bool:
        return self.gives_up or self.fails_with_a_child


class PlannedError(Exception):
    pass


# The jobs.


def workflow(plan: Plan) -> str:
    report_start(plan.name, plan)
    try:
        for action in plan.actions:
            _ACTIONS[action](plan)
    except CaptureLost:  # only a fault excuses the run that follows
        _note("unfinished", plan)
        raise
    except BaseException as error:
        if isinstance(error, Exception) and not isinstance(error, PlannedError):
            history.record(
                "defect", what=f"{plan.name} raised {error!r}"
            )  # else a retry may hide it
        _note("unfinished", plan, again=True)
        raise
    _note("end", plan)
    if plan.gives_up:
        raise GiveUp(FAILED)
    return result_of(plan.name, current_job().attempt)


def send(name: str, in_transaction: bool) -> None:
    job = current_job()
    value = result_of(job.id, job.attempt)

    def signal() -> int:
        with application().begin() if in_transaction else contextlib.nullcontext() as session:
            return job.scheduler.signal(RECEIVE, value, key=name, session=session)

    history.record("signalled", job=name, value=value, count=_patiently(signal))


def cancel(name: str) -> None:
    _patiently(lambda: current_job().scheduler.cancel_all(key=name))


def _patiently(work: Callable[[], T]) -> T:
    while True:
        try:
            return work()
        except (sa.exc.DBAPIError, StoreUnavailable) as error:
            # A rollback that fails hides the exception by which a job gives way, which must pass.
            hidden = error.__context__
            while isinstance(hidden, Exception):
                hidden = hidden.__context__
            if hidden:
                raise hidden from None
        time.sleep(0.1)


def _note(kind: str, plan: Plan, **details: Any) -> None:
    history.record(kind, job=plan.name, attempt=current_job().attempt, **details)


# A workflow's actions.


def _step(plan: Plan, step: str, work: Callable[[], None] = lambda: None) -> int:
    """Return the attempt that recorded it."""

    def run() -> int:
        _note("ran", plan, step=step)
        work()
        return current_job().attempt

    recorded_by = current_job().step(step, run)
    _note("passed", plan, step=step, value=recorded_by)
    return recorded_by


def _commit(plan: Plan) -> None:
    job = current_job()

    def write() -> None:
        row = {"kind": "step_row", "job": plan.name, "attempt": job.attempt}
        try:
            with application().begin() as connection:
                connection.execute(FACTS.insert(), row)
                job.complete_step(connection, job.attempt)
        except CaptureLost as error:
            if "complete already" not in str(error):  # as it is if a commit's reply was lost
                raise

    _step(plan, COMMIT, lambda: _patiently(write))


def _fail_once(plan: Plan) -> None:
    if _step(plan, "fail once") == current_job().attempt:
        raise PlannedError


def _receive(plan: Plan) -> None:
    try:
        value = current_job().receive(RECEIVE, str, timeout=plan.timeout)
    except TimeoutError:
        value = TIMED_OUT
    _note("passed", plan, step=RECEIVE, value=value)


def _gather(plan: Plan) -> None:
    jobs = [*map(_job, plan.children), *(job for each in plan.children for job in _senders(each))]
    results = current_job().gather(GATHER, jobs, return_exceptions=plan.return_exceptions)
    shown = [
        FAILED if isinstance(result, JobFailed) and FAILED in result.error else str(result)
        for result in results[: len(plan.children)]
    ]
    _note("passed", plan, step=GATHER, value=shown)
    _step(plan, GO_ON)


_ACTIONS: dict[str, Callable[[Plan], object]] = {
    "work": lambda plan: _step(plan, "work", lambda: time.sleep(plan.seconds)),
    "sleep": lambda plan: current_job().sleep("sleep", 0.5),
    "fail once": _fail_once,
    COMMIT: _commit,
    RECEIVE: _receive,
    GATHER: _gather,
}


# Planning and scheduling.


def _new_plan(name: str, rng: random.Random, sql: bool, cancelled: bool, depth: int = 0) -> Plan:
    count = rng.randint(1, 3) if rng.random() < _PARENT_SHARES[depth] else 0
    children = [_new_plan(f"{name}.{n}", rng, sql, cancelled, depth + 1) for n in range(count)]
    shares = {"work": 1, "sleep": 0.25, "fail once": 0.1, RECEIVE: 0.35}
    if cancelled and not depth:  # a cancelled job that raises is kept as failed
        del shares["fail once"]
    shares |= {COMMIT: 0.4 * sql, GATHER: bool(children)}
    actions = [action for action, share in shares.items() if rng.random() < share]
    rng.shuffle(actions)
    timeout, signals = None, []
    if RECEIVE in actions:
        timeout, signals = _new_signals(rng, cancelled)
    if timeout:  # it must begin at once, or no signal could be aimed at its end
        actions.sort(key=lambda action: action != RECEIVE)
    return Plan(
        name=name,
        actions=actions,
        seconds=new_duration(rng),
        timeout=timeout,
        signals=signals,
        children=children,
        # A root must not fail, since it would be kept.
        return_exceptions=rng.random() < 0.5 or (not depth and any(c.fails for c in children)),
        gives_up=depth > 0 and rng.random() < 0.1,
    )


def _new_signals(rng: random.Random, cancelled: bool) -> tuple[float | None, list[float]]:
    """The timeout of a `receive`, and when its signals are sent."""
    if cancelled and rng.random() < 0.5:
        return None, []  # only the cancel can end this wait
    early, late = (None, [0.0]), (None, [rng.uniform(0, 3)])
    two_at_once = None, 2 * [rng.random()]
    racing = _TIMEOUT, [_TIMEOUT + rng.uniform(-0.02, 0.06)]
    too_late = _TIMEOUT, [1.5 * _TIMEOUT]
    return rng.choice((early, late, two_at_once, racing, racing, too_late))


def _job(plan: Plan) -> SchedulerJob:
    retry = _RETRY if "fail once" in plan.actions else None
    return SchedulerJob.call(workflow, plan).options(key=plan.name, retry=retry)


def _senders(plan: Plan) -> Iterator[SchedulerJob]:
    in_transaction = COMMIT in plan.actions  # so only where the store joins them
    for delay in plan.signals:
        yield SchedulerJob.call(send, plan.name, in_transaction).options(run_after=delay)


def _announce(plan: Plan, nested: bool = False) -> None:
    details = {"children": [child.name for child in plan.children], "fails": plan.fails}
    details |= {"typed": True, "cargo": describe(plan), "nested": nested}
    history.record("submit", job=plan.name, due=history.now(), **details)
    for child in plan.children:
        _announce(child, nested=True)


def _must_finish(plan: Plan) -> Iterator[str]:
    """A parent that a child makes fail is discarded, and its other children are cancelled."""
    if not plan.fails_with_a_child:
        yield plan.name
        for child in plan.children:
            yield from _must_finish(child)


def stored_steps(rig: Rig) -> list[str]:
    """Read without the scheduler, which finds steps only by their job."""
    if "sql" not in rig.offers:
        return [key for key in rig.etcd_keys() if "/step/" in key]
    with connect(rig.inspection_url) as connection:
        rows = connection.exec_driver_sql("SELECT job_id, kind, name FROM scheduler_steps")
        return [f"{job_id}/{kind}/{name!r}" for job_id, kind, name in rows]


class Workflows(Transactional):
    """On a store that joins no transactions, it leaves out whatever needs one."""

    weight = 0.5
    needs = frozenset()
    rules = RULES

    def install(self, rig: Rig) -> None:
        if "sql" in rig.offers:
            super().install(rig)

    def connect(self, url: str) -> None:
        self._sql = not url.startswith("etcd")
        if self._sql:
            super().connect(url)

    def submit(self, scheduler: Scheduler, rng: random.Random) -> int:
        cancelled = rng.random() < 0.1
        plan = _new_plan(new_name(workflow), rng, self._sql, cancelled)
        jobs = [_job(plan), *_senders(plan)]
        if cancelled:
            delay = rng.choice((0.1, 3)) * rng.random()  # as it first runs, or as it waits
            jobs.append(SchedulerJob.call(cancel, plan.name).options(run_after=delay))
        _announce(plan)
        scheduler.schedule_many(jobs)
        promised = [] if cancelled else [*_must_finish(plan)]
        for name in promised:
            history.record("ack", job=name)
        return len(promised)

    def collect(self, rig: Rig) -> None:
        if "sql" in rig.offers:
            super().collect(rig)
        for step in stored_steps(rig):
            history.record("step_left", step=step)
