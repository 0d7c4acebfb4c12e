"""A rate counts from a function's first line, however long it takes to get there."""

import asyncio
import contextlib
from pathlib import Path

import pytest

from mistral_sched import Limit, Listener, SchedulerJob, create_scheduler
from mistral_sched.calls import coroutines
from tests.support.manual import ManualClock, ManualEngine
from tests.support.waiting import wait_until

LIMIT = Limit("api", rate=1, per=10)
on_sqlite = pytest.mark.stores("sqlite")
delays = []
starts = []
clock = ManualClock()


def slow_step():
    if delays:
        delays.pop()()


def start(value=None):
    starts.append(clock.now)


async def start_in_a_loop():
    start()


class Slow:
    """A factory, and a serializer."""

    start = staticmethod(start)

    def __init__(self):
        slow_step()

    def serialize(self, value):
        return value

    deserialize = serialize


class SlowListener(Listener):
    def around(self, _attempt):
        slow_step()
        return contextlib.nullcontext()


JOBS = {
    "factory": {"target_factory_func_name": f"{__name__}.Slow", "func_name": "start"},
    "serializer": {
        "func_name": start,
        "func_args": {"value": 1},
        "func_arg_serializers": {"value": f"{__name__}.Slow"},
    },
    "listener": {"func_name": start},
    "loop": {"func_name": start_in_a_loop},
}


@pytest.fixture
def engines(url):
    starts.clear()
    engines = [ManualEngine(url, clock, listeners=[SlowListener()] * n) for n in (0, 0, 1)]
    yield engines
    for engine in engines:
        engine.crash()


def pass_time(seconds, *engines, idle=()):
    for _ in range(seconds // 2):
        clock.sleep(2)
        for engine in idle:
            engine.engine.captures.run_once()
            engine.membership.run_once()
        for engine in engines:
            engine.turn()


@pytest.mark.any_store
@pytest.mark.parametrize(
    ("step", "seconds"), [("factory", 4), *((step, 14) for step in JOBS)], ids=str
)
def test_a_slow_step_brings_no_two_starts_together(engines, step, seconds, monkeypatch):
    peer, slow = engines[0], engines[2 if step == "listener" else 1]
    run = coroutines.run
    monkeypatch.setattr(coroutines, "run", lambda main: slow_step() or run(main))
    slow.scheduler.schedule(SchedulerJob(limit=LIMIT, **JOBS[step]))

    def delay():
        peer.scheduler.schedule(SchedulerJob(func_name=start, limit=LIMIT))
        pass_time(seconds, peer, idle=[slow])

    delays[:] = [delay]
    slow.turn()
    pass_time(12, slow, peer)

    first, second = starts
    assert (delays, 10 <= second - first < 13) == ([], True)


@on_sqlite
def test_an_engine_that_dies_before_it_saves_a_start_does_not_keep_the_rate(engines):
    dead, peer, _ = engines
    dead.scheduler.schedule(SchedulerJob(func_name=start, limit=LIMIT))
    dead.stay_alive()
    dead.find_work()
    assert len(dead.engine.captures.valid()) == 1
    pass_time(90, peer)

    assert len(starts) == 1


def meet(folder, number):
    """It lasts until the other job has started, which the rate allows once this start is known."""
    Path(folder, str(number)).touch()
    wait_until(lambda: len(list(Path(folder).iterdir())) == 2)


async def meet_in_a_loop(folder, number):
    await asyncio.to_thread(meet, folder, number)


@on_sqlite
@pytest.mark.slow
@pytest.mark.parametrize(
    ("executor", "function"), [("local", meet), ("asyncio", meet_in_a_loop), ("process", meet)]
)
def test_each_executor_reports_a_start_while_the_job_runs(
    url, executor, function, tmp_path_factory
):
    folder, limit = str(tmp_path_factory.mktemp("met")), Limit("api", rate=1, per=0.1)
    jobs = [SchedulerJob.call(function, folder, n).options(limit=limit, keep=60) for n in range(2)]
    with create_scheduler(url, executor=executor, in_memory_workers=2) as scheduler:
        results = [scheduler.result(job.id, timeout=60) for job in scheduler.schedule_many(jobs)]

    assert results == [None, None]
