"""Lets coroutines use the synchronous code, without blocking their event loop.

asyncio is imported only where it is used: it is slow to import, and most hosts do without.
"""

from __future__ import annotations

import contextlib
import contextvars
import queue
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent import futures
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from mistral_sched.errors import ConfigError
from mistral_sched.forking import ForkAware

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

_THREADS = 32
_LOOP_CHECK = 0.5


class Bridge(NamedTuple):
    """An async session, and the synchronous one that it wraps, which `run_sync` passes."""

    session: Any
    sync_session: Any


bridge: contextvars.ContextVar[Bridge | None] = contextvars.ContextVar("bridge", default=None)
"""Set while synchronous code runs on an event loop, and so must not block."""

saved_context: contextvars.ContextVar[Any] = contextvars.ContextVar("saved_context")
"""What a coroutine's `JobContext.save()` gave, for the thread that schedules on its behalf."""


def with_saved_context(saved: object, work: Callable[[], T]) -> T:
    token = saved_context.set(saved)
    try:
        return work()
    finally:
        saved_context.reset(token)


class _Threads(ForkAware):
    """Not the loop's executor, which a host's work may fill, and which refuses work at exit."""

    def __init__(self) -> None:
        self._after_fork_in_child()
        self._watch_forks()

    def _after_fork_in_child(self) -> None:
        self._work: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._idle = self._started = 0

    def submit(self, work: Callable[[], object]) -> None:
        with self._lock:
            if self._idle <= 0 and self._started < _THREADS:
                threading.Thread(
                    target=self._serve, name="mistral_sched-async", daemon=True
                ).start()
                self._started += 1
            else:
                self._idle -= 1
        self._work.put(work)

    def _serve(self) -> None:
        while True:
            self._work.get()()
            with self._lock:
                self._idle += 1


_threads = _Threads()


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Once begun, the work runs to its end, even if the caller is cancelled."""
    import asyncio

    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    context.run(bridge.set, None)
    future: asyncio.Future[T] = loop.create_future()

    def settle(put: Callable[[Any], None], outcome: object) -> None:
        if not future.done():
            put(outcome)

    def run() -> None:
        outcome: tuple[Callable[[Any], None], object]
        try:
            outcome = future.set_result, None if future.cancelled() else context.run(work)
        except StopIteration as error:  # a future refuses it
            outcome = future.set_exception, RuntimeError(repr(error))
        except BaseException as error:
            outcome = future.set_exception, error
        with contextlib.suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(settle, *outcome)

    _threads.submit(run)
    return future


async def in_session(session: Any, work: Callable[[Any], T], otherwise: str) -> T:
    """Call `work` with the synchronous session that an async one wraps.

    `otherwise` names what to use instead, if the session is not async.
    """
    if not is_async(session):
        raise ConfigError(
            f"session must be an AsyncSession or AsyncConnection, not {type(session).__name__}; "
            f"for a synchronous one, use {otherwise}"
        )
    if callable(session):  # an async_scoped_session
        session = session()

    def bridged(sync_session: Any) -> T:
        token = bridge.set(Bridge(session, sync_session))
        try:
            return work(sync_session)
        finally:
            bridge.reset(token)

    result: T = await session.run_sync(bridged)
    return result


def is_async(session: object) -> bool:
    kinds = sys.modules.get("sqlalchemy.ext.asyncio")
    return kinds is not None and isinstance(
        session, (kinds.AsyncSession, kinds.AsyncConnection, kinds.async_scoped_session)
    )


def refuse_async(session: object, otherwise: str) -> None:
    if is_async(session):
        raise ConfigError(f"this call cannot use an {type(session).__name__}; use {otherwise}")


class _LoopEnded(Exception):
    """A task that a thread waited for was cancelled from outside, or its loop closed."""


def wait_on(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> T:
    """From another thread, run a coroutine on `loop`. Whatever it raises is raised here."""
    import asyncio

    ended: futures.Future[T] = futures.Future()

    async def run() -> None:
        canary = Canary(loop)
        canary.watch_this_context()
        try:
            ended.set_result(await coroutine)
        except BaseException as error:  # a SystemExit would end the loop
            ended.set_exception(_LoopEnded() if cancelled_by_host(error) else error)
        finally:
            canary.release()

    if loop.is_closed():
        raise _LoopEnded
    task = asyncio.run_coroutine_threadsafe(run(), loop)
    while not futures.wait([ended], _LOOP_CHECK).done:
        if loop.is_closed() or (task.cancelled() and not ended.done()):
            raise _LoopEnded
    return ended.result()


def is_cancel(error: BaseException) -> bool:
    return "asyncio" in sys.modules and isinstance(error, sys.modules["asyncio"].CancelledError)


class Canary:
    """An idle task, which is cancelled only when the host cancels every task to end its loop.

    A job's own task cannot tell that from a stray `CancelledError`: Python 3.10 has no
    `Task.cancelling()`, and a `TaskGroup` that has failed may leave the count raised.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._released: asyncio.Future[None] = loop.create_future()
        self._task = loop.create_task(self._idle(), name="mistral_sched-canary")

    async def _idle(self) -> None:
        await self._released

    @property
    def cancelled(self) -> bool:
        return self._released.cancelled() or self._task.cancelled()

    def watch_this_context(self) -> None:
        """Tasks made from now on in the current context are watched too."""
        _canary.set(self)

    def release(self) -> None:
        if not (self._released.done() or self._task.get_loop().is_closed()):
            self._released.set_result(None)


_canary: contextvars.ContextVar[Canary | None] = contextvars.ContextVar("canary", default=None)


def cancelled_by_host(error: BaseException) -> bool:
    """Whether a job raised this because the host is ending its loop."""
    if not any(map(is_cancel, leaves(error))):
        return isinstance(error, _LoopEnded)
    canary = _canary.get()
    return canary is not None and canary.cancelled


def leaves(error: BaseException) -> list[BaseException]:
    """The exceptions in a group, such as a `TaskGroup` raises, however nested. Else the error."""
    home = sys.modules.get("builtins" if sys.version_info >= (3, 11) else "exceptiongroup")
    group: Any = error
    if not isinstance(error, getattr(home, "BaseExceptionGroup", ())):
        return [error]
    return [leaf for inner in group.exceptions for leaf in leaves(inner)]
