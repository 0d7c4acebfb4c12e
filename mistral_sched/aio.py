"""The scheduler for asyncio services."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from mistral_sched import awaiting
from mistral_sched.api import create_scheduler
from mistral_sched.calls.contexts import refuse_thread_local
from mistral_sched.config.settings import is_set, load_settings
from mistral_sched.errors import ConfigError
from mistral_sched.job import JobContext
from mistral_sched.listeners import Listener
from mistral_sched.results import pause_for, raise_unless_done
from mistral_sched.scheduler import Scheduler

if TYPE_CHECKING:
    from oslo_config import cfg
    from sqlalchemy import Engine
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession
    from typing_extensions import Unpack

    from mistral_sched.config.keywords import Keywords

P = ParamSpec("P")
T = TypeVar("T")


def create_async_scheduler(
    connection: str | AsyncEngine | Engine | EllipsisType | None = ...,
    *,
    conf: cfg.ConfigOpts | None = None,
    session_provider: Callable[[], AsyncSession | AsyncConnection | None] | None = None,
    context: JobContext | None = None,
    listeners: Iterable[Listener] = (),
    **options: Unpack[Keywords],
) -> AsyncScheduler:
    """As `create_scheduler`, with `asyncio` as the default executor.

    The scheduler's own connections are synchronous ones, on its own threads, so that a blocked
    loop costs no heartbeat. They take an AsyncEngine's URL and `connect_args`; what they cannot
    use is a ConfigError.
    """
    if session_provider is not None and not callable(session_provider):
        raise ConfigError("session_provider must be a function that returns a session or None")
    chosen = options.get("executor") or (conf is not None and is_set(conf, "executor"))
    if not chosen and load_settings(conf, **options).scheduler_type != "legacy":
        options["executor"] = "asyncio"
    target: Any = connection
    if hasattr(target, "sync_engine"):
        from mistral_sched.stores.sql import engines  # SQLAlchemy is slow to import

        target = engines.synchronous(target)
    scheduler = create_scheduler(
        target,
        conf=conf,
        session_provider=_BridgedProvider(session_provider) if session_provider else None,
        context=context,
        listeners=listeners,
        **options,
    )
    refuse_thread_local(scheduler.context, "use create_scheduler, from threads")
    return AsyncScheduler(scheduler)


def _awaitable(
    method: Callable[Concatenate[Scheduler, P], T],
    *,
    reads_session: bool = False,
    saves_context: bool = False,
) -> Callable[Concatenate[AsyncScheduler, P], Coroutine[Any, Any, T]]:
    """Make a call on a thread or, if it joins a transaction, through that session."""
    name = method.__name__
    takes_session = "session" in inspect.signature(method).parameters

    async def call(self: AsyncScheduler, /, *args: P.args, **kwargs: P.kwargs) -> T:
        work: Callable[..., T] = functools.partial(getattr(self.sync, name), *args, **kwargs)
        session = kwargs.get("session")
        provider, context = self.sync.session_provider, self.sync.context
        joins = takes_session or reads_session
        if session is None and joins and isinstance(provider, _BridgedProvider):
            session = provider.host_provider()
        if session is None:
            if saves_context and context is not None:  # the thread may not see the caller's
                work = functools.partial(awaiting.with_saved_context, context.save(), work)
            return await self._in_thread(work)
        return await awaiting.in_session(
            session,
            lambda joined: work(session=joined) if takes_session else work(),
            "mistral_sched.create_scheduler, or this scheduler's `sync`",
        )

    functools.update_wrapper(call, method)
    return call


class AsyncScheduler:
    """`Scheduler`'s methods as coroutines, none of which blocks the event loop."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.sync = scheduler
        """The same scheduler, for threads."""

    def _in_thread(self, work: Callable[[], T]) -> Awaitable[T]:
        """A provider whose sessions belong to threads has its own way to the caller's."""
        return getattr(self.sync.session_provider, "in_thread", awaiting.in_thread)(work)

    async def __aenter__(self) -> AsyncScheduler:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop(graceful=True)

    async def start(self) -> None:
        """Begin to run jobs, on this loop if they are tasks. If cancelled, it stops again.

        Raises:
            SchedulerError: Its tasks are on another loop, which is not closed.
        """
        start = functools.partial(self.sync.start_on, asyncio.get_running_loop())
        starting = awaiting.in_thread(start)
        try:
            await asyncio.shield(starting)
        except asyncio.CancelledError:
            with contextlib.suppress(Exception):  # a start that fails leaves nothing to stop
                if await _despite_cancels(starting):
                    await _despite_cancels(awaiting.in_thread(self.sync.stop))
            raise

    async def stop(self, graceful: bool = False, timeout: float | None = None) -> None:
        """As `Scheduler.stop`. If cancelled, it tells the running jobs to stop."""
        try:
            await awaiting.in_thread(lambda: self.sync.stop(graceful, timeout))
        except asyncio.CancelledError:
            await _despite_cancels(awaiting.in_thread(lambda: self.sync.stop(timeout=0)))
            raise

    async def wait(self, id: str, timeout: float | None = None) -> None:
        """As `Scheduler.wait`, with no thread held meanwhile."""
        began = time.monotonic()
        while job := await self.get(id):
            await asyncio.sleep(pause_for(job, began, timeout))
        await self._in_thread(lambda: raise_unless_done(self.sync.store, id))

    async def result(self, id: str, timeout: float | None = None) -> Any:
        """As `Scheduler.result`, with no thread held meanwhile."""
        with contextlib.suppress(TimeoutError):
            return await self._in_thread(lambda: self.sync.result(id, 0))
        ended = asyncio.wrap_future(await awaiting.in_thread(lambda: self.sync.results.watch(id)))
        try:
            in_time, _ = await asyncio.wait([ended], timeout=timeout)
        finally:
            ended.cancel()
        if not in_time:
            raise TimeoutError(f"job {id} has not ended after {timeout:g} s")
        return await self.result(id, timeout)  # it waits again only if retried after a failure

    health = _awaitable(Scheduler.health)
    schedule = _awaitable(Scheduler.schedule, saves_context=True)
    schedule_many = _awaitable(Scheduler.schedule_many, saves_context=True)
    cancel = _awaitable(Scheduler.cancel)
    reschedule = _awaitable(Scheduler.reschedule)
    retry = _awaitable(Scheduler.retry)
    cancel_all = _awaitable(Scheduler.cancel_all)
    retry_all = _awaitable(Scheduler.retry_all)
    signal = _awaitable(Scheduler.signal)
    history = _awaitable(Scheduler.history)
    purge = _awaitable(Scheduler.purge)
    add_recurring = _awaitable(Scheduler.add_recurring)
    remove_recurring = _awaitable(Scheduler.remove_recurring)
    list_recurring = _awaitable(Scheduler.list_recurring)
    has_scheduled_jobs = _awaitable(Scheduler.has_scheduled_jobs, reads_session=True)
    get = _awaitable(Scheduler.get)
    list_jobs = _awaitable(Scheduler.list_jobs)
    backlog = _awaitable(Scheduler.backlog)
    pause_queue = _awaitable(Scheduler.pause_queue)
    resume_queue = _awaitable(Scheduler.resume_queue)
    pause_recurring = _awaitable(Scheduler.pause_recurring)
    resume_recurring = _awaitable(Scheduler.resume_recurring)
    run_recurring = _awaitable(Scheduler.run_recurring)


@dataclass
class _BridgedProvider:
    """Gives the synchronous scheduler the session that the async one got from `host_provider`."""

    host_provider: Callable[[], Any]

    def __call__(self) -> Any:
        current = awaiting.bridge.get()
        return current and current.sync_session


async def _despite_cancels(future: asyncio.Future[T]) -> T:
    """For cleaning up after a cancel, which an anyio scope repeats at every `await`."""
    while not future.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([future])
    return future.result()
