"""No retry runs beside a call that has timed out and not returned."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from mistral_sched import JobFailed, Retry, SchedulerJob, current_job
from mistral_sched.inspection.inspector import Inspector
from tests.support.engines import PATIENCE
from tests.support.journal import Journal
from tests.support.manual import ManualClock, ManualEngine
from tests.support.waiting import wait_until


async def swallow_the_cancel(directory, name, gate):
    journal, attempt = Journal(directory), current_job().attempt
    journal.record("start", name, attempt=attempt)
    while not journal.is_open(gate):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0.02)
    journal.record("end", name, attempt=attempt)


POOL = ThreadPoolExecutor(4)


async def wait_for_a_thread(directory, name, gate, way):
    journal, attempt = Journal(directory), current_job().attempt

    def block():
        journal.record("start", name, attempt=attempt)
        wait_until(lambda: journal.is_open(gate))
        journal.record("end", name, attempt=attempt)

    if way == "own pool":
        await asyncio.get_running_loop().run_in_executor(POOL, block)
    elif way == "child task":
        await asyncio.gather(asyncio.sleep(PATIENCE), asyncio.to_thread(block))
    elif way == "shielded":
        await asyncio.shield(asyncio.to_thread(block))
    elif way == "swallowed":
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.to_thread(block)
    else:
        await asyncio.to_thread(block)


def engine(cluster, **options):
    scheduler = cluster.scheduler(**options)
    scheduler.start()
    return scheduler


def wait_until_timed_out(scheduler, job):
    wait_until(lambda: scheduler.get(job.id).error == "timed out after 0.2 s")


def assert_the_second_follows_the_first(journal):
    journal.open_gate("gate")
    second = journal.wait_for("start", "stuck", count=2)
    assert second.attempt == 2
    assert journal.wait_for("end", "stuck").attempt == 1
    assert journal.events("end", "stuck")[0].time <= second.time


@pytest.mark.any_store
@pytest.mark.parametrize("kind", ["thread", "coroutine", "serial"])
def test_a_retry_waits_for_the_call(cluster, journal, kind):
    scheduler = engine(cluster, executor="asyncio" if kind == "coroutine" else "local")
    function = {"func": swallow_the_cancel} if kind == "coroutine" else {}
    job = cluster.job("stuck", gate="gate", **function)
    job = replace(job, timeout=0.2, retry=Retry(2, delay=0), serial=kind == "serial")
    stored = scheduler.schedule(job)

    wait_until_timed_out(cluster.client, stored)
    scheduler.wait(scheduler.schedule(cluster.job("due later", run_after=0.3)).id, PATIENCE)

    assert len(journal.events("start", "stuck")) == 1
    why = Inspector(scheduler.store, scheduler.settings).job(stored.id)["reason"]
    assert why.code == ("running" if kind == "serial" else "timed_out")
    assert_the_second_follows_the_first(journal)
    wait_until(lambda: not any(job.lingers_on for job in scheduler.store.get([stored.id])))


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("executor", ["asyncio", "local"])
@pytest.mark.parametrize("way", ["to_thread", "own pool", "child task", "shielded", "swallowed"])
def test_a_retry_waits_for_the_thread_that_a_coroutine_awaited(cluster, journal, executor, way):
    scheduler = engine(cluster, executor=executor)
    job = cluster.job("stuck", gate="gate", func=wait_for_a_thread, way=way)
    stored = scheduler.schedule(replace(job, timeout=0.2, retry=Retry(2, delay=0)))

    wait_until_timed_out(scheduler, stored)
    scheduler.wait(scheduler.schedule(cluster.job("due later", run_after=0.3)).id, PATIENCE)

    assert len(journal.events("start", "stuck")) == 1
    assert_the_second_follows_the_first(journal)


@pytest.mark.any_store
@pytest.mark.slow
@pytest.mark.parametrize("then", ["it returns", "its engine dies"])
def test_a_retry_by_hand_on_another_engine_waits_too(cluster, journal, then):
    first = cluster.start(in_memory_workers=1)
    stored = first.schedule(replace(cluster.job("stuck", gate="gate"), timeout=0.2))
    with pytest.raises(JobFailed, match="timed out"):
        cluster.client.wait(stored.id, PATIENCE)
    first.call(take_no_more_jobs)
    other = engine(cluster)

    assert other.retry(stored.id)

    wait_until_timed_out(other, stored)
    due = other.get(stored.id).run_at
    wait_until(lambda: other.get(stored.id).run_at > due, message="it to be put off again")
    assert other._engine.membership.report.take()["failed"] == 0
    assert len(journal.events("start", "stuck")) == 1
    if then == "it returns":
        assert_the_second_follows_the_first(journal)
    else:
        first.kill()
        assert journal.wait_for("start", "stuck", count=2).attempt == 2
        journal.open_gate("gate")


def fail():
    raise ValueError


@pytest.mark.any_store
def test_a_job_that_is_cancelled_as_it_is_put_off_has_not_failed(url, monkeypatch):
    manual = ManualEngine(url, ManualClock())
    monkeypatch.setattr(manual.engine.timeouts, "lingers", lambda _: True)
    job = SchedulerJob.call(fail).options(timeout=60, retry=Retry(2, delay=0))
    stored = manual.scheduler.schedule(job)
    manual.turn()
    manual.find_work()
    assert manual.run_job()

    manual.scheduler.cancel(stored.id)
    manual.record()

    assert manual.scheduler.get(stored.id) is None
    manual.stop()


@pytest.mark.stores("postgresql")
@pytest.mark.slow
@pytest.mark.usefixtures("broker")
def test_a_retry_on_any_worker_waits(cluster, journal):
    sender = cluster.start()
    cluster.start(role="worker")
    cluster.start(role="worker")
    job = replace(cluster.job("stuck", gate="gate"), timeout=0.2, retry=Retry(2, delay=0))
    stored = sender.schedule(job)

    wait_until_timed_out(cluster.client, stored)
    due = cluster.client.get(stored.id).run_at
    wait_until(lambda: cluster.client.get(stored.id).run_at > due, message="it to be put off")

    assert_the_second_follows_the_first(journal)


def take_no_more_jobs(scheduler):
    for loop in scheduler._engine.feeding_loops:
        loop.stop()
