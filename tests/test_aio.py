"""The async interface, async sessions, and jobs that are tasks."""

import asyncio
import contextlib
import functools
import inspect
import subprocess
import sys
import threading
import traceback

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from mistral_sched import (
    CaptureLost,
    ConfigError,
    JobFailed,
    Limit,
    Scheduler,
    SchedulerJob,
    create_scheduler,
    current_job,
)
from mistral_sched.aio import AsyncScheduler, create_async_scheduler
from mistral_sched.stores.sql.pool import Pool
from tests.support.engines import NEVER, NO_RESCUE, PATIENCE
from tests.support.waiting import wait_until

DRIVERS = {"sqlite": "aiosqlite", "postgresql": "asyncpg", "mysql": "aiomysql"}
QUIET = NO_RESCUE | {"heartbeat_interval": NEVER / 2}
INSERT = sa.text("INSERT INTO effects VALUES (1)")
on_sqlite = pytest.mark.stores("sqlite")
bodies = []


async def act(number, **arguments):
    await bodies[number](**arguments)


def plain(number):
    return bodies[number]()


def job(body, function=act, **controls):
    bodies.append(body)
    return SchedulerJob(func_name=function, func_args={"number": len(bodies) - 1}, **controls)


async def nothing():
    pass


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), PATIENCE))

    return run


async def until(condition):
    while not await condition():
        await asyncio.sleep(0.01)


@pytest.fixture
def db(request, store_name, url, host):
    """The host's AsyncEngine."""
    driver = getattr(request, "param", DRIVERS[store_name])
    url = sa.make_url(url).set(drivername=f"{store_name}+{driver}", query={})
    return create_async_engine(url, poolclass=sa.NullPool)


@pytest.fixture(autouse=True)
def _never_on_the_loop(monkeypatch):
    """The scheduler's own connections block, so no event loop may use one."""
    acquire, blocked = Pool.acquire, []

    def spy(pool):
        callers = [frame.f_code.co_name for frame, _ in traceback.walk_stack(None)]
        if asyncio._get_running_loop() and "create_scheduler" not in callers:
            blocked.append(callers)
        return acquire(pool)

    monkeypatch.setattr(Pool, "acquire", spy)
    yield
    assert blocked == []


async def is_empty(scheduler):
    return not await scheduler.list_jobs()


async def effects(db):
    async with db.connect() as connection:
        return await connection.scalar(sa.text("SELECT count(*) FROM effects"))


def test_every_call_is_a_coroutine():
    for name in (name for name in vars(Scheduler) if not name.startswith("_")):
        if name in ("refusal", "start_on"):  # for our own use
            continue
        assert inspect.iscoroutinefunction(getattr(AsyncScheduler, name)), name


@pytest.mark.slow
def test_the_calls_are_typed(tmp_path):
    (tmp_path / "user.py").write_text(
        "from mistral_sched.aio import create_async_scheduler\n"
        "async def main() -> None:\n"
        "    reveal_type(await create_async_scheduler().cancel('id'))\n"
        "    await create_async_scheduler().schedule('job')\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "user.py"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    assert 'bool"' in output
    assert 'expected "SchedulerJob"' in output


@in_a_loop
async def test_a_job_joins_an_async_transaction(db):
    ran = asyncio.Queue()

    def noting(name, **controls):
        return job(lambda: ran.put(name), **controls)

    async with create_async_scheduler(db, **QUIET) as scheduler:
        async with AsyncSession(db) as session:
            await scheduler.schedule(noting("rolled back"), session=session)
        assert not await scheduler.has_scheduled_jobs()
        async with AsyncSession(db) as session, session.begin():
            await scheduler.schedule(noting("session"), session=session)
            later = await scheduler.schedule(noting("moved", run_after=600), session=session)
            assert await scheduler.reschedule(later.id, 0, session=session)
            dropped = await scheduler.schedule(noting("cancelled"), session=session)
            assert await scheduler.cancel(dropped.id, session=session)
            await scheduler.schedule_many([noting("group", key="group")] * 2, session=session)
            assert await scheduler.cancel_all(key="group", session=session) == 2
        async with db.begin() as connection:
            serial = [noting(name, key="chat-\N{GRINNING FACE}", serial=True) for name in "ab"]
            await scheduler.schedule_many(serial, session=connection)
        async with db.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
            await scheduler.schedule_many([noting("c"), noting("d", key="d")], session=connection)

        assert {await ran.get() for _ in range(6)} == {"session", "moved", *"abcd"}
    assert ran.empty()


@in_a_loop
async def test_results_are_awaited_with_no_thread_each(db):
    gate = asyncio.Event()

    async def ship():
        await gate.wait()
        async with db.begin() as connection:
            await current_job().acomplete(connection, result="shipped")

    async with create_async_scheduler(db, **QUIET) as scheduler:
        stored = await scheduler.schedule(job(ship, keep=600))
        waiters = asyncio.gather(*(scheduler.result(stored.id) for _ in range(100)))
        with pytest.raises(TimeoutError):  # it would find no thread, if they held them
            await scheduler.result(stored.id, 0.01)
        gate.set()
        assert await waiters == ["shipped"] * 100


@in_a_loop
async def test_acomplete_is_fenced_and_an_open_transaction_is_rolled_back(db):
    lost, sessions = asyncio.Event(), []

    async def ship(commit=True, stolen=False):
        if stolen:
            async with db.begin() as thief:
                await thief.execute(sa.text("DELETE FROM scheduled_jobs"))
        sessions.append(session := AsyncSession(db))
        await session.execute(INSERT)
        try:
            await current_job().acomplete(session)
        except CaptureLost:
            await session.rollback()
            lost.set()
        if commit:
            await current_job().async_scheduler.schedule(job(nothing), session=session)
            await session.commit()

    async with create_async_scheduler(db, **QUIET) as scheduler:
        await scheduler.wait((await scheduler.schedule(job(ship))).id)
        open_one = await scheduler.schedule(job(lambda: ship(commit=False)))
        with pytest.raises(JobFailed, match="left open"):
            await scheduler.wait(open_one.id)
        await scheduler.schedule(job(lambda: ship(commit=False, stolen=True)))
        await lost.wait()
        await until(lambda: is_empty(scheduler))
    assert await effects(db) == 1


@pytest.mark.stores("postgresql")
@pytest.mark.parametrize("db", ["psycopg"], indirect=True)
def test_psycopg_works_too(db):
    test_acomplete_is_fenced_and_an_open_transaction_is_rolled_back(db=db)
    test_a_job_joins_an_async_transaction(db=db)


@pytest.mark.parametrize("scheduler_type", ["default", "legacy"])
@in_a_loop
async def test_the_ambient_session_is_joined(db, scheduler_type):
    async with AsyncSession(db) as session:
        scheduler = create_async_scheduler(
            db, session_provider=lambda: session, scheduler_type=scheduler_type
        )
        await scheduler.schedule_many([job(nothing, key="k"), job(nothing)])
        assert await AsyncScheduler(scheduler.sync).has_scheduled_jobs(key="k")  # as in a job
        await session.rollback()
        assert not await scheduler.has_scheduled_jobs(key="k")
        await scheduler.stop()


@on_sqlite
@in_a_loop
async def test_the_wrong_kind_of_session_names_the_right_call(db, host):
    scheduler = create_async_scheduler(db)
    with pytest.raises(ConfigError, match=r"use mistral_sched.aio.create_async_scheduler"):
        create_scheduler(db)
    with pytest.raises(ConfigError, match=r"use mistral_sched.aio.create_async_scheduler"):
        await asyncio.to_thread(scheduler.sync.schedule, job(nothing), session=AsyncSession(db))
    with host.connect() as connection:
        with pytest.raises(ConfigError, match=r"use mistral_sched.create_scheduler"):
            await scheduler.schedule(job(nothing), session=connection)

        async def sync_call():
            current_job().complete(AsyncSession(db))

        async with scheduler:
            for body, remedy in (
                (sync_call, r"use await current_job\(\).acomplete"),
                (lambda: current_job().acomplete(connection), r"use current_job\(\).complete"),
            ):
                with pytest.raises(JobFailed, match=remedy):
                    await scheduler.wait((await scheduler.schedule(job(body))).id)


@on_sqlite
@in_a_loop
async def test_tasks_share_the_hosts_loop_up_to_their_number(url):
    loop, running, full, gate = asyncio.get_running_loop(), [], asyncio.Event(), asyncio.Event()

    async def hold():
        assert asyncio.get_running_loop() is loop
        running.append(threading.active_count())
        if len(running) == 200:
            full.set()
        await gate.wait()

    async with create_async_scheduler(url, in_memory_tasks=200) as scheduler:
        threads = threading.active_count()
        jobs = await scheduler.schedule_many([job(hold)] * 210)
        await full.wait()
        assert len(await scheduler.list_jobs("waiting")) == 10
        assert max(running) < threads + 10
        gate.set()
        # A plain function gets a thread, and what it returns is awaited on the loop.
        jobs.append(await scheduler.schedule(job(hold, plain)))
        jobs.append(await scheduler.schedule(job(hold, limit=Limit("api", rate=1))))
        await asyncio.gather(*(scheduler.wait(each.id) for each in jobs))


@on_sqlite
@in_a_loop
async def test_busy_threads_hold_up_no_coroutine(url):
    gate = threading.Event()
    async with create_async_scheduler(url, in_memory_workers=2) as scheduler:
        await scheduler.schedule_many([job(lambda: gate.wait(PATIENCE), plain)] * 3)
        await scheduler.wait((await scheduler.schedule(job(nothing))).id)
        gate.set()


@on_sqlite
@pytest.mark.parametrize("function", [act, plain])
@pytest.mark.parametrize(
    ("cause", "left"), [("timeout", "failed"), ("cancel", None), ("stop", "waiting")]
)
@in_a_loop
async def test_a_task_is_cancelled(url, function, cause, left):
    began, ended = asyncio.Event(), asyncio.Event()

    async def sleep():
        began.set()
        try:
            await asyncio.sleep(600)
        except asyncio.CancelledError:  # to swallow it is not to finish
            ended.set()

    async def is_left():
        return getattr(await scheduler.get(stored.id), "state", None) == left

    async with create_async_scheduler(url) as scheduler:
        timeout = 0.1 if cause == "timeout" else None
        stored = await scheduler.schedule(job(sleep, function, timeout=timeout))
        await began.wait()
        if cause != "timeout":
            await (scheduler.cancel(stored.id) if cause == "cancel" else scheduler.stop())
        await ended.wait()
        await until(is_left)


@on_sqlite
@pytest.mark.parametrize("error", [SystemExit, ValueError])
@in_a_loop
async def test_what_a_task_raises_fails_only_its_job(url, error):
    async def fail():
        raise error

    async with create_async_scheduler(url) as scheduler:
        for function in (act, plain):
            with pytest.raises(JobFailed, match=error.__name__):
                await scheduler.wait((await scheduler.schedule(job(fail, function))).id)


@on_sqlite
@in_a_loop
async def test_a_blocked_loop_costs_no_heartbeat_and_no_capture(url, sql):
    def times():
        query = "SELECT heartbeat_at, captured_at FROM scheduler_nodes, scheduled_jobs"
        return sql.exec_driver_sql(query).one()

    async def block():
        for _ in range(3):
            before = times()
            wait_until(lambda before=before: all(map(float.__gt__, times(), before)))
        assert not current_job().should_stop

    brisk = {"heartbeat_interval": 0.05, "captured_job_timeout": 1}
    async with create_async_scheduler(url, **brisk) as scheduler:
        await scheduler.wait((await scheduler.schedule(job(block))).id)


@on_sqlite
@in_a_loop
async def test_a_cancelled_caller_leaves_nothing_half_done(url, monkeypatch):
    scheduler, ran = create_async_scheduler(url, **QUIET), asyncio.Event()
    store = scheduler.sync.store

    async def cancel_during(call, target, name):
        inside, gate, real = threading.Event(), threading.Event(), getattr(target, name)
        with monkeypatch.context() as patch:
            patch.setattr(target, name, lambda *a: (inside.set(), gate.wait(), real(*a))[-1])
            task = asyncio.ensure_future(call)
            await asyncio.to_thread(inside.wait)
            task.cancel()
            await asyncio.sleep(0)
            gate.set()
            with pytest.raises(asyncio.CancelledError):
                await task

    async def note():
        ran.set()

    await cancel_during(scheduler.start(), store, "register")
    assert not (await scheduler.health()).started
    async with scheduler:
        await cancel_during(scheduler.schedule(job(note)), store, "insert")
        await ran.wait()


@on_sqlite
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("function", [act, plain])
@pytest.mark.parametrize("cancels_tasks", [True, False])
def test_a_loop_that_ends_under_a_job_gives_the_job_back(url, cancels_tasks, function):
    scheduler = create_async_scheduler(url)

    async def main():
        began = asyncio.Event()
        await scheduler.start()

        async def sleep():
            began.set()
            await asyncio.sleep(600)

        stored = await scheduler.schedule(job(sleep, function))
        await began.wait()
        return stored

    if cancels_tasks:
        stored = asyncio.run(main())
    else:
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            stored = loop.run_until_complete(main())

    wait_until(lambda: scheduler.sync.get(stored.id).state == "waiting")
    assert "event loop was closed" in scheduler.sync.health().problems[0]
    scheduler.sync.stop(graceful=True)
