"""What a job raises reaches the log record and the listeners."""

import contextlib
import gc
import weakref

import pytest

from mistral_sched import GiveUp, JobFailed, Listener, Retry, SchedulerJob
from tests.support.engines import PATIENCE
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite")
locals_seen = []


class Declined(Exception):
    def __init__(self, card, reason):  # so pickle cannot rebuild it
        super().__init__(f"{card}: {reason}")


def charge(how="key"):
    raise {"key": KeyError("card"), "give up": GiveUp("no"), "odd": Declined(7, "stolen")}[how]


async def acharge(how):
    charge(how)


def hold_something():
    something = Listener()
    locals_seen.append(weakref.ref(something))
    raise KeyError("card")


class Collector(Listener):
    def __init__(self):
        self.seen = []

    @contextlib.contextmanager
    def around(self, attempt):
        yield
        self.seen.append(attempt.exception)


def fail(scheduler, job):
    with pytest.raises(JobFailed):
        scheduler.wait(scheduler.schedule(job).id, PATIENCE)


@pytest.mark.parametrize("executor", ["local", "asyncio", "process"])
def test_the_record_and_the_listener_have_the_exception(cluster, caplog, executor):
    collector = Collector()
    scheduler = cluster.scheduler(executor=executor, listeners=[collector])
    scheduler.start()
    for how in ("key", "give up", "odd"):
        retry = Retry(2, delay=0) if how != "odd" else None
        fail(scheduler, SchedulerJob(func_name=acharge, func_args={"how": how}, retry=retry))
    scheduler.stop(graceful=True)

    logged = [record.exc_info[1] for record in caplog.records if record.exc_info]
    assert logged == collector.seen
    assert [type(error) for error in logged[:3]] == [KeyError, KeyError, GiveUp]
    assert (type(logged[3]).__name__, str(logged[3])) == ("Declined", "7: stolen")
    assert caplog.text.count("in acharge") == 4


def shout():
    raise ValueError("\ud800" + "x" * 1_000_000)


@pytest.mark.parametrize("executor", ["local", "process"])
def test_any_exception_can_be_written_to_a_log_file(cluster, caplog, executor):
    with cluster.scheduler(executor=executor) as scheduler:
        fail(scheduler, SchedulerJob(func_name=shout))
    assert "in shout" in caplog.text
    assert len(caplog.text.encode()) < 50_000


def test_the_legacy_scheduler_logs_it_too(cluster, caplog):
    scheduler = cluster.scheduler(scheduler_type="legacy")
    job = scheduler.schedule(SchedulerJob(func_name=charge))
    scheduler.start()
    [record] = wait_until(lambda: [r for r in caplog.records if job.id in r.getMessage()])
    assert record.exc_info[0] is KeyError


@pytest.mark.parametrize("executor", ["local", "asyncio"])
def test_the_jobs_frames_are_freed_without_a_collection(cluster, monkeypatch, executor):
    monkeypatch.setattr("mistral_sched.engine.failures.LOG.disabled", True)  # pytest keeps records
    scheduler = cluster.scheduler(executor=executor)
    scheduler.start()
    gc.disable()
    try:
        fail(scheduler, SchedulerJob(func_name=hold_something))
        wait_until(lambda: locals_seen[-1]() is None, 10)
    finally:
        gc.enable()
