"""The calls by which a job becomes a workflow: steps, sleeps, signals and children."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TypeVar, overload

from mistral_sched import awaiting, typed
from mistral_sched.calls.encoding import due_time, encode_exactly
from mistral_sched.calls.invocation import Suspended
from mistral_sched.engine import children
from mistral_sched.engine.journal import Journal, in_step
from mistral_sched.errors import CaptureLost, InvalidJob, SchedulerError
from mistral_sched.job import SchedulerJob
from mistral_sched.records import Step
from mistral_sched.rules import workflows
from mistral_sched.rules.workflows import Awaited, Wait
from mistral_sched.stores import uncommitted
from mistral_sched.stores.base import NO_SESSIONS, Transaction
from mistral_sched.typed import steps as values
from mistral_sched.typed.values import from_text, to_text

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from mistral_sched.engine.current import CallState
    from mistral_sched.engine.engine import Engine
    from mistral_sched.scheduler import Scheduler

P = ParamSpec("P")
T = TypeVar("T")
End = float | timedelta | datetime

_making = threading.Lock()


class Workflow:
    """The part of `CurrentJob` that has steps.

    A job that goes on is run again from its top. Each call here that it has finished then returns
    what it returned before, and all other code runs again.
    """

    _state: CallState
    _engine: Engine

    @property
    def scheduler(self) -> Scheduler:
        return self._engine.scheduler

    def _journal(self, feature: str) -> Journal:
        state = self._state
        if state.refusal:
            raise InvalidJob(state.refusal.format(feature))
        if state.journal is None:
            with _making:
                state.journal = state.journal or Journal(state, self._engine)
        return state.journal

    # Steps.

    def step(self, name: str, func: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `func`, and record what it returns. Once it is recorded, it is never called again.

        What it raises passes through, and is not recorded.
        """
        journal = self._journal("step")
        name = journal.check(name)
        if not (found := journal.begin(name, "step")):
            with self._running(journal, name, func):
                result = func(*args, **kwargs)
                if inspect.iscoroutine(result):
                    result.close()
                    raise InvalidJob(f"the step {name!r} is a coroutine; use await job.astep()")
                found = self._record(journal, name, result)
        value: T = self._value_of(journal, found, func)
        return value

    @overload
    async def astep(
        self, name: str, func: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    @overload
    async def astep(
        self, name: str, func: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    async def astep(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """As `step`, for a coroutine. A `func` that is not `async def` is called on a thread."""
        journal = self._journal("astep")
        try:
            name = journal.check(name)
            await journal.steps_ended(name)  # its thread outlives a task that was cancelled
            begin = functools.partial(journal.begin, name, "step")
            if not (found := await awaiting.in_thread(begin) if journal.must_read() else begin()):
                call = functools.partial(func, *args, **kwargs)
                found = await self._await_step(journal, name, call)
        except Suspended:
            await _after_other_steps(journal)
        return self._value_of(journal, found, func)

    async def _await_step(self, journal: Journal, name: str, call: functools.partial[Any]) -> Step:
        import asyncio

        def on_thread() -> Step | Awaitable[Any]:
            """A cancel does not stop a thread, so this one records what its function did."""
            with self._running(journal, name, call.func):
                result = call()
                return (
                    result if inspect.isawaitable(result) else self._record(journal, name, result)
                )

        try:
            begun = (
                None if inspect.iscoroutinefunction(call) else await asyncio.to_thread(on_thread)
            )
        except asyncio.CancelledError:
            journal.release(name)
            raise
        if isinstance(begun, Step):
            return begun
        with self._running(journal, name, call.func):
            result = await (begun or call())
            return await awaiting.in_thread(lambda: self._record(journal, name, result))

    @contextlib.contextmanager
    def _running(self, journal: Journal, name: str, func: Callable[..., object]) -> Iterator[None]:
        token = in_step.set((journal, name))
        journal.running[name] = func
        try:
            journal.give_way_if_told()
            yield
        except BaseException:
            journal.release(name)
            raise
        finally:
            journal.running.pop(name, None)
            in_step.reset(token)

    def _record(self, journal: Journal, name: str, result: object) -> Step:
        look = functools.partial(self._engine.store.get, [journal.job.id])
        if self._state.completed and not journal.patiently(look):  # the step has ended its job
            return journal.in_doubt.get(name) or self._new_step(journal, name, result)
        if name not in journal.in_doubt:
            if self._state.should_stop and self._state.told_to_stop:  # it may be half done
                journal.give_way()
            found = journal.record(self._new_step(journal, name, result))
        elif not (found := journal.settle(name)):
            uncommitted.roll_back(uncommitted.left_open(self._state))
            raise SchedulerError(
                f"the step {name!r} called complete_step, and returned without a commit; commit "
                "the session within the step's function"
            )
        assert found is not None
        return found

    def _new_step(self, journal: Journal, name: str, result: object) -> Step:
        func, max_size = journal.running[name], self._engine.settings.max_job_size
        text, problem = encode_exactly(result, max_size, lambda: self._result_type(func))
        if problem:
            journal.fail(f"the result of the step {name!r} {problem}")
        return journal.new_step("step", name, text)

    def _result_type(self, func: Callable[..., object]) -> typed.ValueType:
        return values.result_of_step(func, self._state.function)

    def _value_of(self, journal: Journal, step: Step, func: Callable[..., object]) -> Any:
        """Even the first run gets the value that is stored, so that no later run gets another."""
        stored = step.value and from_text(step.value)
        if not values.needs_type(stored):
            return typed.shown_result(stored)
        try:
            return self._result_type(func).read(stored)
        except InvalidJob as reason:
            journal.fail(
                f"the result of the step {step.name!r} cannot be read back: {reason}. Annotate "
                "the step's function with the class, or import that in the job's module"
            )

    def complete_step(self, session: Transaction, result: object = None) -> None:
        """In a step's function, record the step in that transaction. `step` returns `result`.

        Commit before the function returns. The transaction's effects then happen exactly once.

        Raises:
            CaptureLost: The job is no longer this attempt's. Do not commit.
        """
        journal, state = self._journal("complete_step"), self._state
        awaiting.refuse_async(session, "await current_job().acomplete_step(session)")
        if not self._engine.store.joins_transactions:
            raise InvalidJob(NO_SESSIONS)
        current = in_step.get()
        if not current or current[0] is not journal or (name := current[1]) not in journal.running:
            raise InvalidJob("complete_step works only inside a step's function; see complete()")
        if journal.is_recorded(name, session):
            raise CaptureLost(f"the step {name!r} is complete already; roll the transaction back")
        state.completing = True
        if state.timed_out or not journal.record_in(session, self._new_step(journal, name, result)):
            state.told_to_stop = True
            raise CaptureLost(
                f"job {state.job.id} has timed out, or was taken by another engine; roll the "
                "transaction back"
            )

    async def acomplete_step(self, session: Transaction, result: object = None) -> None:
        """As `complete_step`, for an AsyncSession or AsyncConnection."""
        complete = functools.partial(self.complete_step, result=result)
        await awaiting.in_session(session, complete, "current_job().complete_step(session)")

    # Waits.

    def sleep(self, name: str, duration: End) -> None:
        """Free the worker, and go on after so long, or at that time."""
        journal = self._journal("sleep")
        name = journal.check(name)
        until = self._time(journal, "a sleep", duration)
        if not journal.begin(name, "sleep"):  # only a job that is due is run again
            step = journal.new_step("sleep", name, to_text({"until": until}))
            journal.suspend(Wait(Awaited("sleep", name), until, step))

    async def asleep(self, name: str, duration: End) -> None:
        """As `sleep`, for a coroutine."""
        await self._off_loop("asleep", name, lambda: self.sleep(name, duration))

    def _time(self, journal: Journal, what: str, end: End) -> float:
        """One in the past means now: a later run may compute it from the same deadline."""
        when = SchedulerJob(run_at=end) if isinstance(end, datetime) else SchedulerJob(end)
        earliest = journal.now()
        try:
            return max(due_time(when, earliest, self._engine.clock.latest()), earliest)
        except InvalidJob:
            raise InvalidJob(
                f"{what} takes seconds or a timedelta, up to 100 years, or a datetime with a time "
                "zone, before the year 2200"
            ) from None

    @overload
    def receive(self, name: str, kind: type[T], *, timeout: End | None = None) -> T: ...

    @overload
    def receive(self, name: str, kind: TypeForm[T], *, timeout: End | None = None) -> T: ...

    @overload
    def receive(self, name: str, *, timeout: End | None = None) -> Any: ...

    def receive(self, name: str, kind: Any = Any, *, timeout: End | None = None) -> Any:
        """Return the value of the signal with this name. Until it comes, the worker is free.

        Raises:
            TimeoutError: It had not come after `timeout`.
        """
        journal = self._journal("receive")
        name = journal.check(name)
        if isinstance(kind, int | str | End):
            raise InvalidJob(
                f"receive takes the signal's type after its name, not {type(kind).__name__}; "
                "give a time limit as timeout="
            )
        deadline = None if timeout is None else self._time(journal, "a timeout", timeout)
        found = journal.begin(name, "receive")
        outcome = workflows.outcome_of(found) if found else None
        while not outcome and not journal.look_for_signal(name):
            step = found or journal.new_step("receive", name, to_text({"until": deadline}))
            until = workflows.deadline_of(step)
            if until is None or self._engine.clock.latest() < until:
                new = None if found else step
                journal.suspend(Wait(Awaited("signal", name), until, new, journal.signals_seen))
            timed_out = journal.new_step("receive", name, '{"outcome":"timed_out"}')
            outcome = "timed_out" if journal.record(timed_out, unless_signalled=True) else None
        if outcome == "timed_out":
            raise TimeoutError(f"the signal {name!r} did not come in time")
        text = journal.signals[name].value
        try:
            value = values.signal_from_stored(kind, text and from_text(text))
        except InvalidJob as reason:
            remedy = "Give receive its class" if kind is Any else "Send it again"
            journal.fail(f"the signal {name!r} does not fit: {reason}. {remedy}, then retry")
        if not outcome:
            journal.record(journal.new_step("receive", name, '{"outcome":"received"}'))
        return value

    @overload
    async def areceive(self, name: str, kind: type[T], *, timeout: End | None = None) -> T: ...

    @overload
    async def areceive(self, name: str, kind: TypeForm[T], *, timeout: End | None = None) -> T: ...

    @overload
    async def areceive(self, name: str, *, timeout: End | None = None) -> Any: ...

    async def areceive(self, name: str, kind: Any = Any, *, timeout: End | None = None) -> Any:
        """As `receive`, for a coroutine."""
        receive = functools.partial(self.receive, name, kind, timeout=timeout)
        return await self._off_loop("areceive", name, receive)

    def gather(
        self, name: str, jobs: Iterable[SchedulerJob], *, return_exceptions: bool = False
    ) -> list[Any]:
        """Schedule children, and return their results in order. Meanwhile the worker is free.

        A child that fails for good, is cancelled or expires makes this job failed. With
        `return_exceptions`, its result is a `JobFailed`, `JobCancelled` or `JobExpired` instead.
        """
        journal = self._journal("gather")
        name = journal.check(name)
        journal.begin(name, "gather")
        try:
            return children.gather(
                journal, self.scheduler, name, jobs, return_exceptions=return_exceptions
            )
        except Exception:
            journal.release(name)
            raise

    async def agather(
        self, name: str, jobs: Iterable[SchedulerJob], *, return_exceptions: bool = False
    ) -> list[Any]:
        """As `gather`, for a coroutine."""
        gather = functools.partial(self.gather, name, jobs, return_exceptions=return_exceptions)
        if (context := self.scheduler.context) is not None:  # the thread may not see the job's
            gather = functools.partial(awaiting.with_saved_context, context.save(), gather)
        return await self._off_loop("agather", name, gather)

    async def _off_loop(self, feature: str, name: str, work: Callable[[], T]) -> T:
        journal = self._journal(feature)
        try:
            journal.check(name)
            return await awaiting.in_thread(work)
        except Suspended:
            return await _after_other_steps(journal)


async def _after_other_steps(journal: Journal) -> NoReturn:
    """Hold a wait back, since a task group would cancel the steps under way."""
    await journal.finish_steps()
    journal.raise_suspended()
