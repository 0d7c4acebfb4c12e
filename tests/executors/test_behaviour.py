"""The conformance kit passes under each local executor, and through the async interface."""

import asyncio
import contextlib
import inspect
import tempfile
import threading

import pytest

from mistral_sched.aio import create_async_scheduler
from mistral_sched.testing import conformance
from mistral_sched.testing.conformance import harness, jobs
from mistral_sched.testing.conformance.harness import client, journal, scheduler  # noqa: F401
from tests.executors import remote_journal
from tests.support.databases import reused_url, url  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.stores("postgresql")]

ONLY_THREADS = (
    "test_a_job_that_outlasts_the_timeout_keeps_its_capture_and_runs_once",
    "test_a_serial_job_that_has_timed_out_keeps_its_key_until_it_returns",
    "test_stuck_threads_get_stand_ins_up_to_a_limit",
)

# The others run no engine.
globals().update(
    (name, test)
    for name, test in vars(conformance).items()
    if name.startswith("test_") and {"make", "scheduler"} & set(inspect.signature(test).parameters)
)


class Blocking:
    """Makes each call of an async scheduler on its loop, and waits for it."""

    def __init__(self, wrapped, loop):
        self._scheduler, self._loop = wrapped, loop

    def __getattr__(self, name):
        method = getattr(self._scheduler, name)
        return lambda *args, **kwargs: asyncio.run_coroutine_threadsafe(
            method(*args, **kwargs), self._loop
        ).result()

    def __eq__(self, other):
        return other is self or other is self._scheduler.sync


@pytest.fixture(scope="module")
def loop():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(params=["process", "asyncio", "async-interface"])
def way(request):
    return request.param


@pytest.fixture
def scheduler_type():
    return "default"


@pytest.fixture
def make(request, url, scheduler_type, journal, way, loop):  # noqa: F811
    if way == "process" and "journal.action" in inspect.getsource(request.function):
        pytest.skip("its job is a closure of the test's; test_process.py covers the same ground")
    if way == "process" and request.function.__name__ in ONLY_THREADS:
        pytest.skip("it expects a job to outlive being told to stop, and a child is killed")
    made = []

    def make(connection=url, **given):
        options = harness._OPTIONS | {"fixed_delay": harness.HOUR} | given
        options["listeners"] = [*listeners, *given.get("listeners", ())]
        options["in_memory_tasks"] = given.get("in_memory_workers")
        if way == "async-interface":
            made.append(Blocking(create_async_scheduler(connection, **options), loop))
        else:
            made.append(harness.create_scheduler(connection, executor=way, **options))
        return made[-1]

    with contextlib.ExitStack() as stack:
        listeners = []
        if way == "process":
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            listeners.append(stack.enter_context(remote_journal.served(journal, f"{folder}/s")))
        yield make
        journal.gate.set()
        for each in made:
            each.stop(graceful=True, timeout=jobs.PATIENCE)
