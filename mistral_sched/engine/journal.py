"""One attempt's steps: those that earlier attempts recorded, and the writing of more."""

from __future__ import annotations

import logging
import reprlib
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, NoReturn, TypeVar

from mistral_sched.calls.encoding import storable
from mistral_sched.calls.invocation import Crashed, GaveUp, Suspended, describe
from mistral_sched.errors import InvalidJob, StoreUnavailable
from mistral_sched.group_commit import GroupCommit
from mistral_sched.records import Edit, Failure, Job, Step, StepKind
from mistral_sched.rules import workflows
from mistral_sched.rules.workflows import ID_PREFIX, Awaited, Wait
from mistral_sched.stores import editing, uncommitted
from mistral_sched.stores.base import Store, Transaction

if TYPE_CHECKING:
    from mistral_sched.engine.current import CallState
    from mistral_sched.engine.engine import Engine

LOG = logging.getLogger(__name__)

T = TypeVar("T")

MAX_NAME = 200
MAX_STEPS = 50_000
MAX_SIZE = 2**28
"""Bytes in all of a job's steps, which are in memory together while it runs."""

_RETRY = 0.1
_RECHECK = 0.005
_SWALLOWED = (
    "it caught the exception by which a job waits, and went on. Let a BaseException pass: catch "
    "Exception, and do not wait within asyncio.gather(return_exceptions=True)"
)

in_step: ContextVar[tuple[Journal, str] | None] = ContextVar("mistral_sched.step", default=None)
_has_waited: ContextVar[tuple[Suspended, object] | None] = ContextVar("waited", default=None)
"""The wait that was raised in this context, and the task in which it was."""


def check_name(name: object) -> str:
    is_text = isinstance(name, str) and 0 < len(name) <= MAX_NAME
    if not (isinstance(name, str) and is_text and (name.isprintable() or storable(name) == name)):
        raise InvalidJob(
            f"the name of a step or a signal is text of 1 to {MAX_NAME} characters, with no NUL, "
            f"not {reprlib.repr(name)}"
        )
    return str.__str__(name)


class Journal:
    """The threads or tasks of one job share it."""

    def __init__(self, state: CallState, engine: Engine) -> None:
        self.job = state.job
        self.steps: dict[str, Step] = {}
        self.signals: dict[str, Step] = {}
        self.signals_seen = self.job.signals
        self.endings: dict[str, list[Step]] = defaultdict(list)
        """The results and errors of its children, by the prefix of their ids."""
        self.running: dict[str, Callable[..., object]] = {}
        """The function of each step that has begun, and is not yet recorded."""
        self.in_doubt: dict[str, Step] = {}
        """The steps that were written in a transaction which may or may not have committed."""
        self.suspended: Suspended | None = None
        self._state = state
        self._engine = engine
        self._store = engine.store
        self._clock = engine.store.clock.local
        self._is_read = not self.job.has_rows
        self._checked_at = state.started_at or 0.0
        self._used: set[str] = set()
        self._size = 0
        self._has_progressed = False
        # Two locks, so that a task which begins a step does not wait, on its loop, for a write.
        self._beginning = threading.Lock()
        self._writing = threading.Lock()
        self._misuse: InvalidJob | None = None
        self._outage: str | None = None

    # Beginning a step.

    def check(self, name: object) -> str:
        """Raise unless the caller may begin a step. This never waits for the store."""
        name, state = check_name(name), self._state
        if (outer := in_step.get()) and outer[0] is self:
            raise InvalidJob(
                f"the step {name!r} was begun inside the step {outer[1]!r}, and steps do not nest; "
                "call it from the job's own function, or make the outer step a child job"
            )
        if self._misuse:
            raise InvalidJob(*self._misuse.args)
        if self.suspended:
            if self.suspended.wait and self._has_swallowed():
                self.fail(_SWALLOWED)
            self.raise_suspended()
        if state.completed or (state.finished_at and not state.should_stop):
            raise InvalidJob(f"the step {name!r} is outside its job, which has ended")
        return name

    def _has_swallowed(self) -> bool:
        """A pool's thread does catch a wait, but only to hand it to the job's own."""
        is_own = uncommitted.running.get() is self._state
        return is_own and _has_waited.get() == (self.suspended, _task()) and not _is_unwinding()

    def must_read(self) -> bool:
        """Whether `begin` would wait for the store."""
        return not self._is_read or bool(self.in_doubt) or self._may_be_lost()

    def _may_be_lost(self) -> bool:
        """After a freeze, the job's thread may go on before the renewer has found out."""
        return self._clock.monotonic() - self._checked_at > self._engine.captures.trusted_for

    def begin(self, name: str, kind: StepKind) -> Step | None:
        """Return its record, if it has one."""
        with self._beginning:
            if name in self._used:
                self.fail(f"it has two steps named {name!r}; give each a name of its own")
            if not self._is_read:
                self._keep(self._read())
                self._is_read = True
            if self._may_be_lost():
                asked_at = self._clock.monotonic()
                self._refresh()
                self._checked_at = asked_at
            found = self.settle(name) if name in self.in_doubt else self.steps.get(name)
            if found and found.kind != kind:
                self.fail(
                    f"{name!r} was recorded by {found.kind}(), and is now a {kind}(); rename it"
                )
            if not found and (len(self.steps) >= MAX_STEPS or self._size > MAX_SIZE):
                self.fail(
                    f"a job has at most {MAX_STEPS:,} steps, with {MAX_SIZE >> 20} MiB of results; "
                    "go on in a new job, or in children"
                )
            self._used.add(name)
            return found

    def release(self, name: str) -> None:
        """The step has raised, so the job may try it again."""
        self._used.discard(name)

    def is_recorded(self, name: str, tx: Transaction) -> bool:
        """Whether an earlier `complete_step` stands, in this transaction or in another."""
        if (step := self.in_doubt.get(name)) and not editing.read_step(self._store, step.key, tx):
            del self.in_doubt[name]
        return name in self.in_doubt

    def settle(self, name: str) -> Step | None:
        """Learn whether a transaction has recorded the step."""
        self._keep(self._read("step", name, 1))
        self.in_doubt.pop(name, None)
        if found := self.steps.get(name):
            self._note_progress()
        return found

    def look_for_signal(self, name: str) -> Step | None:
        """It may have come while the job ran. The count is read first, so it is never ahead."""
        if name not in self.signals and (stored := self._refresh()).signals != self.signals_seen:
            self._keep(self._read("signal"))
            self.signals_seen = stored.signals
        return self.signals.get(name)

    def _keep(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if step.kind == "signal":
                self.signals[step.name] = step
            elif step.kind in ("child_result", "child_error"):
                self.endings[step.name[:ID_PREFIX]].append(step)
            else:
                self.steps[step.name] = step
                self._size += len(step.value or "")

    def _read(
        self, kind: StepKind | None = None, name: str = "", limit: int | None = None
    ) -> list[Step]:
        """Give way if another attempt has had the job. It may have added steps, or removed all."""
        job, read = self.job, self._store.steps
        if not (found := self.patiently(lambda: read(job.id, kind, name, limit, token=job.token))):
            self._refresh()
        return found

    def _refresh(self) -> Job:
        """The job as it is stored. If it is no longer this attempt's, give way."""
        for stored in self.patiently(lambda: self._store.get([self.job.id])):
            if stored.version == self.job.version:
                self.job.catch_up(stored)
                return stored
        return self.give_way()

    # Recording one.

    def now(self) -> float:
        self.patiently(self._store.clock.sync)
        return self._store.clock.earliest()

    def new_step(self, kind: StepKind, name: str, value: str | None = None) -> Step:
        return Step(self.job.id, kind, name, self.now(), value)

    def _edit(self, step: Step) -> Edit:
        """A step renews its capture, since a renewal passes over a job that is being written."""
        changes = {"captured_at": step.recorded_at}
        if not self._has_progressed:
            changes |= workflows.progressed(self.job)
        return Edit(
            self.job, changes, None, (), [step], [step.key] if step.name in self.steps else ()
        )

    def record_in(self, tx: Transaction, step: Step) -> bool:
        """Return whether the job is still this attempt's."""
        self.in_doubt[step.name] = step
        return editing.write_captured(self._store, self.job, lambda: self._edit(step), tx)

    def record(self, step: Step, *, unless_signalled: bool = False) -> Step | None:
        """Return the step as it is stored, or None if a signal has come first."""
        with self._writing:
            if step.kind == "step" and step.name in self.steps:  # by a task that was cancelled
                return self.steps[step.name]
            edit = self._edit(step)
            if unless_signalled:
                edit.job = self.job.changed({"signals": self.signals_seen})
                edit.changes = {**(edit.changes or {}), "signals": self.signals_seen + 1}
            try:
                if not (self._engine.steps.write(edit) or self._record_alone(edit)):
                    return None
            except InvalidJob as error:
                self.fail(f"the step {step.name!r} cannot be recorded: {error}")
            except Suspended:
                if self._outage and step.kind == "step":
                    # Record it as the attempt ends, and so after any lock that the job has itself.
                    wait = Wait(Awaited("sleep", step.name), step.recorded_at, step)
                    self._outage, self.suspended = None, Suspended(wait)
                self.raise_suspended()
            if unless_signalled:
                self.job.signals = self.signals_seen = self.signals_seen + 1
            self._keep([step])
            self._note_progress()
            return step

    def _record_alone(self, edit: Edit) -> bool:
        """The job is locked, cancelled or lost, or else the answer to a write was."""
        [step] = edit.steps

        def attempt() -> bool:
            while True:
                stored = self._refresh()
                edit.job.cancelled = stored.cancelled
                if editing.read_step(self._store, step.key) == step:
                    return True
                if not edit.applies(stored):
                    return False
                if self._store.change([edit], wait=True):
                    return True

        return self.patiently(attempt)

    def _note_progress(self) -> None:
        if not self._has_progressed:
            self._has_progressed = True
            self._state.note_step()

    def patiently(self, work: Callable[[], T]) -> T:
        """An outage must not look like a failure of the step, which the job might try to undo."""
        clock, give_up_at = self._clock, None
        while True:
            try:
                return work()
            except StoreUnavailable as error:
                now = clock.monotonic()
                give_up_at = give_up_at or now + self._engine.settings.captured_job_timeout
                self._engine.throttle.warn(
                    LOG, "Job %s waits for the store: %s", self.job.id, error
                )
                if self._state.should_stop:
                    self.give_way()
                if now >= give_up_at:
                    self._outage = f"its steps were out of reach: {error}"
                    self.suspend(None)
            clock.sleep(_RETRY)

    # Ending the attempt.

    async def finish_steps(self) -> None:
        """Begin no more, and let other tasks record theirs, which would else run again."""
        self.suspended = self.suspended or Suspended(None)
        await self.steps_ended()

    async def steps_ended(self, name: str | None = None) -> None:
        while name in self.running if name else self.running:
            import asyncio

            await asyncio.sleep(_RECHECK)

    def give_way_if_told(self) -> None:
        if self.suspended:
            self.raise_suspended()
        if self._state.should_stop or self._state.leaving or self.job.cancelled:
            self.give_way()

    def give_way(self) -> NoReturn:
        self._state.told_to_stop = True
        self.suspend(None)

    def suspend(self, wait: Wait | None) -> NoReturn:
        """If two tasks wait at once, the second one's wait begins when the job is run again."""
        self.suspended = self.suspended or Suspended(wait)
        self.raise_suspended()

    def raise_suspended(self) -> NoReturn:
        assert self.suspended is not None
        _has_waited.set((self.suspended, _task()))
        raise Suspended(self.suspended.wait)

    def fail(self, problem: str) -> NoReturn:
        """Fail the job for good, even if it catches the error. No retry could do better."""
        self._misuse = self._misuse or InvalidJob(problem)
        raise self._misuse from None

    def judge(self, failure: Failure | None) -> Failure | None:
        """How the call has ended, given what it raised."""
        if self._outage:
            return Crashed(self._outage)
        if self.suspended and self.suspended.wait and failure is None:
            self._misuse = self._misuse or InvalidJob(_SWALLOWED)
        if self._misuse is None:
            return failure
        gave_up = GaveUp(describe(self._misuse))
        gave_up.exception, self._misuse = self._misuse, None
        return gave_up


class StepWriter:
    """Lets the steps of a process's jobs share a commit."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._group = GroupCommit[tuple[Edit, set[str]]]()

    def write(self, edit: Edit) -> bool:
        """False if the edit may not have been made. A locked job holds up no other."""
        made: set[str] = set()
        try:
            self._group.write((edit, made), self._write_all)
        except StoreUnavailable:
            return False
        return edit.job.id in made

    def _write_all(self, batch: Sequence[tuple[Edit, set[str]]]) -> None:
        changed = self._store.change([edit for edit, _ in batch])
        for edit, made in batch:
            made.update(changed & {edit.job.id})


def _is_unwinding() -> bool:
    """Whether this is a `finally` or an `except` through which a wait is passing."""
    error = sys.exc_info()[1]
    while error and not isinstance(error, Suspended | GeneratorExit):
        error = error.__context__
    return error is not None


def _task() -> object:
    try:
        return sys.modules["asyncio"].current_task()
    except (KeyError, RuntimeError):
        return None
