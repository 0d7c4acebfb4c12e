"""Cancels, exception groups, second loops, and starts that fail."""

import asyncio
import builtins
import contextlib
import itertools
import sys
import threading

import anyio
import pytest

from mistral_sched import (
    CaptureLost,
    GiveUp,
    JobFailed,
    Retry,
    RetryAfter,
    SchedulerError,
    create_scheduler,
    current_job,
)
from mistral_sched.aio import create_async_scheduler
from mistral_sched.testing import ManualScheduler
from tests.support.engines import PATIENCE
from tests.support.waiting import wait_until
from tests.test_aio import act, in_a_loop, job, nothing, plain

if sys.version_info >= (3, 11):
    Group = builtins.BaseExceptionGroup
else:
    from exceptiongroup import BaseExceptionGroup as Group

pytestmark = pytest.mark.stores("sqlite")


async def awaits_a_cancelled_task():
    helper = asyncio.create_task(asyncio.sleep(600))
    helper.cancel()
    await helper


async def cancels_itself():
    asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
    await asyncio.sleep(600)


async def does_so_after_a_cancel_that_it_handled():
    with contextlib.suppress(asyncio.CancelledError):
        await cancels_itself()
    await awaits_a_cancelled_task()


@pytest.mark.parametrize("function", [act, plain])
@pytest.mark.parametrize(
    "stray", [awaits_a_cancelled_task, cancels_itself, does_so_after_a_cancel_that_it_handled]
)
@in_a_loop
async def test_a_stray_cancel_fails_the_job_once(url, function, stray):
    runs, before = [], asyncio.all_tasks()

    async def body():
        runs.append(current_job().attempt)
        await stray()

    async with create_async_scheduler(url) as scheduler:
        with pytest.raises(JobFailed, match="CancelledError"):
            await scheduler.wait((await scheduler.schedule(job(body, function))).id)
    assert runs == [1]
    assert asyncio.all_tasks() == before


@pytest.mark.parametrize("function", [act, plain])
@in_a_loop
async def test_a_host_that_cancels_every_task_costs_only_a_delivery(url, function):
    began, before = asyncio.Queue(), asyncio.all_tasks()

    async def body():
        began.put_nowait(attempt := current_job().attempt)
        await (asyncio.sleep(600) if attempt == 1 else awaits_a_cancelled_task())

    async with create_async_scheduler(url) as scheduler:
        stored = await scheduler.schedule(job(body, function))
        await began.get()
        for task in asyncio.all_tasks() - before:
            task.cancel()
        with pytest.raises(JobFailed, match="CancelledError"):
            await scheduler.wait(stored.id)
        assert (await scheduler.get(stored.id)).attempt == 2


def group(*errors):
    return Group("in a task group", errors)


@pytest.mark.parametrize(
    ("error", "wait"),
    [
        (group(RetryAfter(5)), 5),
        (group(RetryAfter(5), group(group(RetryAfter(9)), RetryAfter(7))), 9),
        (group(RetryAfter(5), asyncio.CancelledError()), 5),
        (group(RetryAfter(5), KeyError()), 100),
        (group(CaptureLost("taken")), 100),
        (group(KeyError(), RetryAfter(5), group(GiveUp("gone"))), None),
    ],
)
def test_what_a_job_decides_is_found_in_a_group(error, wait):
    def body():
        raise error

    with ManualScheduler() as scheduler:
        stored = scheduler.schedule(job(body, plain, retry=Retry(delay=100, max_delay=100)))
        scheduler.run_due()
        left = scheduler.get(stored.id)
        if wait is None:
            assert left.state == "failed"
        else:
            assert (left.run_at - scheduler.now).total_seconds() == wait


@in_a_loop
async def test_retry_after_is_honoured_in_a_real_task_group(url):
    async def request():
        if current_job().attempt == 1:
            raise RetryAfter(0)

    async def body():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(anyio.sleep, 0)
            tasks.start_soon(request)

    async with create_async_scheduler(url) as scheduler:
        await scheduler.wait((await scheduler.schedule(job(body))).id)


def test_a_scheduler_moves_to_a_second_loop_only_once_the_first_is_closed(url):
    scheduler = create_async_scheduler(url)

    async def start_and_run():
        await scheduler.start()
        await scheduler.wait((await scheduler.schedule(job(nothing))).id, PATIENCE)

    with contextlib.closing(asyncio.new_event_loop()) as first:
        first.run_until_complete(start_and_run())
        with pytest.raises(SchedulerError, match="another event loop"):
            asyncio.run(start_and_run())
        first.run_until_complete(start_and_run())
    asyncio.run(start_and_run())
    scheduler.sync.stop(graceful=True)
    assert scheduler.sync.store.nodes() == []


@in_a_loop
async def test_a_start_that_an_anyio_scope_cancels_stops_again(url):
    scheduler = create_async_scheduler(url)
    with anyio.CancelScope() as scope:
        scope.cancel()
        await scheduler.start()
    assert scope.cancelled_caught
    with scheduler.sync._lifecycle:  # a start that is still under way holds this
        assert not scheduler.sync.health().started


@in_a_loop
async def test_leaving_a_cancelled_anyio_scope_stops_the_scheduler_and_its_jobs(url):
    began, ended = asyncio.Event(), asyncio.Event()

    async def body():
        began.set()
        try:
            await asyncio.sleep(600)
        finally:
            ended.set()

    with anyio.CancelScope() as scope:
        async with create_async_scheduler(url) as scheduler:
            await scheduler.schedule(job(body))
            await began.wait()
            scope.cancel()
    assert ended.is_set()
    assert scheduler.sync._engine is None
    await scheduler.stop(graceful=True)


@pytest.mark.stores("sqlite", "postgresql")
@pytest.mark.parametrize(
    "options", [{}, {"executor": "asyncio"}, {"scheduler_type": "legacy"}], ids=str
)
def test_a_start_that_runs_out_of_threads_leaves_nothing(url, monkeypatch, options):
    scheduler = create_scheduler(url, **options)
    real, me = threading.Thread.start, threading.current_thread()

    def ours():
        return {thread for thread in threading.enumerate() if "mistral_sched" in thread.name}

    def start(thread):
        if threading.current_thread() is me and next(started) >= allowed:
            raise RuntimeError("can't start new thread")
        real(thread)

    scheduler.stop()
    before = ours()
    monkeypatch.setattr(threading.Thread, "start", start)
    for allowed in itertools.count():  # noqa: B007
        started = itertools.count()
        with contextlib.suppress(RuntimeError):
            scheduler.start()
            break
        started = itertools.repeat(-1)
        assert not scheduler.health().started
        assert scheduler.store.nodes() == []
        scheduler.store.close()
        wait_until(lambda: ours() <= before)
    started = itertools.repeat(-1)
    assert allowed > 3
    assert scheduler.health().problems == ()
    scheduler.wait(scheduler.schedule(job(nothing)).id, PATIENCE)
    scheduler.stop()
