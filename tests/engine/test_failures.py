"""Who is told of a failure, and how much is logged."""

import contextlib
import logging
import os

import pytest

from mistral_sched import (
    ConfigError,
    JobCrashed,
    JobFailed,
    JobLogFilter,
    JobUnloadable,
    Listener,
    Retry,
    SchedulerJob,
    StoreUnavailable,
    current_job,
    throttle,
)
from mistral_sched.testing import ManualScheduler
from mistral_sched.testing.conformance import jobs as kit
from mistral_sched.testing.conformance.past import Alerts
from tests.support.engines import PATIENCE
from tests.support.servers import connect

pytestmark = pytest.mark.stores("sqlite")
LOG = logging.getLogger(__name__)


def fail(number=0):
    raise ValueError(number)


def fail_otherwise():
    raise KeyError("rare")


def crash():
    os._exit(3)


def talk():
    LOG.warning("hello")
    if current_job().attempt == 1:
        raise ValueError


async def atalk():
    talk()


@pytest.mark.any_store
def test_only_the_first_engine_that_lacks_the_code_tells(start_engine, clock, monkeypatch):
    alerts = Alerts()
    first = start_engine(listeners=[alerts])
    job = first.scheduler.schedule(SchedulerJob(func_name=f"{__name__}.later"))
    first.turn()
    for name in ("second", "third"):
        start_engine(name, listeners=[alerts]).turn()
    assert len(first.scheduler.store.get([job.id])[0].tried_by.split()) == 3
    monkeypatch.setitem(globals(), "later", fail)

    start_engine("fourth", listeners=[alerts]).turn()

    assert [type(exception) for _, exception in alerts.seen] == [JobUnloadable, ValueError]
    assert [error.node for error in first.scheduler.get(job.id).errors] == ["alpha", "fourth"]


@pytest.mark.any_store
def test_a_new_engine_keeps_an_unloadable_job_that_is_past_its_expiry(start_engine, clock):
    first = start_engine()
    job = first.scheduler.schedule(SchedulerJob(func_name="gone.away", expire_after=1))
    first.turn()
    clock.sleep(2)

    for _ in range(2):
        start_engine("second").turn()

    assert first.scheduler.retry(job.id)


def test_an_untyped_job_that_no_longer_fits_runs_once_it_does(start_engine, monkeypatch):
    alerts, first = Alerts(), start_engine()
    first.scheduler.schedule(SchedulerJob(func_name=fail_otherwise, func_args={"number": 1}))
    first.turn()
    [job] = first.scheduler.list_jobs("failed")
    assert (job.attempt, "no longer fits" in job.error) == (0, True)
    monkeypatch.setitem(globals(), "fail_otherwise", fail)

    start_engine("second", listeners=[alerts]).turn()

    assert [type(exception) for _, exception in alerts.seen] == [ValueError]


def test_a_listener_that_would_never_run_is_refused(url):
    class Async(Listener):
        async def failed(self, job, exception): ...

    with pytest.raises(ConfigError, match="cannot be `async def`"):
        ManualScheduler(url, listeners=[Async()])


def test_a_job_that_keeps_killing_its_engine_is_told_as_a_crash(start_engine, client, clock):
    alerts = Alerts()
    client.schedule(SchedulerJob.call(fail))
    for _ in range(3):
        engine = start_engine(listeners=[alerts], max_deliveries=1)
        engine.stay_alive()
        engine.find_work()
        engine.find_work()
        client.store.remove_node(engine.engine.node_id)

    engine.run_job()
    engine.record()

    assert [type(exception) for _, exception in alerts.seen] == [JobCrashed]


def test_each_crash_of_a_child_is_an_error_and_the_last_is_told(cluster):
    alerts = Alerts()
    options = {"executor": "process", "max_deliveries": 1, "listeners": [alerts]}
    with cluster.scheduler(**options) as scheduler, pytest.raises(JobFailed):
        scheduler.wait(scheduler.schedule(SchedulerJob.call(crash)).id, PATIENCE)

    [(job, exception)] = alerts.seen
    assert type(exception) is JobCrashed
    assert ["exited with status 3" in error.traceback for error in job.errors] == [True, True]


@pytest.mark.any_store
@pytest.mark.parametrize("landed", [True, False])
def test_an_outage_neither_doubles_a_failure_nor_loses_its_stack(start_engine, monkeypatch, landed):
    alerts = Alerts()
    engine = start_engine(listeners=[alerts])
    job = engine.scheduler.schedule(SchedulerJob.call(fail).options(retry=Retry(2, delay=0)))
    engine.turn()
    engine.find_work()
    engine.run_job()
    change = engine.scheduler.store.change

    def lose(edits, *_, **__):
        change(edits if landed else [])
        raise StoreUnavailable("no reply")

    with monkeypatch.context() as outage:
        outage.setattr(engine.scheduler.store, "change", lose)
        with pytest.raises(StoreUnavailable):
            engine.record()
    engine.record()

    [(told, exception)] = alerts.seen
    assert [error.attempt for error in engine.scheduler.get(job.id).errors] == [1, 2]
    assert (type(exception), len(told.errors)) == (ValueError, 2)
    assert exception.__traceback__.tb_next.tb_next.tb_frame.f_code.co_name == "fail"


def test_a_listener_may_retry_the_job():
    class Stubborn(Listener):
        def failed(self, job, exception):
            scheduler.retry(job.id)

    with ManualScheduler(listeners=[Stubborn()]) as scheduler:
        job = scheduler.schedule(SchedulerJob.call(talk).options(keep=60))
        assert scheduler.run_due() == 2
        assert [len(record.errors) for record in scheduler.history(id=job.id)] == [1]


def test_no_record_has_the_context(url):
    with ManualScheduler(url, context=kit.RequestContext()) as scheduler:
        with kit.RequestContext().restore("s3cret"):
            scheduler.schedule(SchedulerJob.call(talk).options(keep=60, retry=Retry(delay=0)))
        scheduler.run_due()
    with connect(url) as sql:
        [row] = sql.exec_driver_sql("SELECT * FROM scheduler_history").all()
    assert "s3cret" not in str(tuple(row))


def complete_at_the_second_try():
    talk()
    with contextlib.closing(current_job().scheduler.host.connect()) as session, session.begin():
        current_job().complete(session, 7)


@pytest.mark.stores("postgresql", "sqlite", "mysql")
def test_a_record_that_complete_writes_has_the_errors(start_engine, host):
    engine = start_engine()
    engine.scheduler.host = host
    job = SchedulerJob.call(complete_at_the_second_try).options(keep=60, retry=Retry(delay=0))
    engine.scheduler.schedule(job)
    engine.turn()
    engine.turn()
    assert [(r.result, len(r.errors)) for r in engine.scheduler.history()] == [(7, 1)]


@pytest.mark.stores("etcd")
@pytest.mark.parametrize("outcome", ["done", "cancelled", "expired"])
def test_arguments_that_do_not_fit_a_record_are_left_out(start_engine, clock, outcome):
    engine = start_engine()
    text, scheduler = '"' * 500_000, engine.scheduler  # a record escapes them once more
    job = SchedulerJob(1, None, len_of, {"text": text}, keep=60, expire_after=2)
    scheduler.schedule_many(
        [
            job.options(key="k"),
            SchedulerJob.call(len_of, "ab").options(key="k", run_after=1, keep=60, expire_after=2),
        ]
    )
    if outcome == "cancelled":
        assert scheduler.cancel_all(key="k") == 2
    clock.sleep(3 if outcome == "expired" else 1)

    engine.turn()

    records = sorted(scheduler.history(), key=lambda record: record.id)
    assert [(r.outcome, r.func_args) for r in records] == [
        (outcome, None),
        (outcome, {"text": "ab"}),
    ]
    assert outcome != "done" or records[0].result == len(text)


def len_of(text):
    return len(text)


def test_a_storm_logs_a_bounded_amount_and_hides_no_other_cause(start_engine, clock, caplog):
    class Broken(Alerts):
        def failed(self, job, exception):
            super().failed(job, exception)
            raise RuntimeError

    engine = start_engine(listeners=[alerts := Broken()])
    storm = [SchedulerJob.call(fail, number) for number in range(300)]
    engine.scheduler.schedule_many([*storm, SchedulerJob.call(fail_otherwise)])
    while engine.turn():
        pass
    assert len(alerts.seen) == 301
    assert len(caplog.records) == 2 * throttle.PER_CAUSE + 1
    assert "KeyError: 'rare'" in caplog.records[-1].message
    caplog.clear()
    clock.sleep(throttle.PERIOD)

    engine.record()

    assert caplog.messages == [
        f"280 more messages were left out: jobs of '{__name__}.fail' failed, with ValueError",
        "281 more messages were left out: the listener Broken failed",
    ]


def test_a_storm_of_warnings_hides_no_error(clock):
    limiter = throttle.Throttle(clock.monotonic)
    for cause in range(1000):
        limiter.allows(LOG, logging.WARNING, str(cause))
    assert limiter.allows(LOG, logging.ERROR, "rare")


def test_a_storm_of_many_causes_is_bounded_too(clock, caplog):
    limiter = throttle.Throttle(clock.monotonic)
    for period in range(2):
        allowed = [limiter.allows(LOG, logging.ERROR, f"cause {n // 5}") for n in range(10_000)]
        assert sum(allowed) == throttle.IN_ALL
        clock.sleep(throttle.PERIOD)
        assert bool(caplog.records) == bool(period)
    assert len(caplog.records) <= throttle.IN_ALL
    assert sum(record.args[0] for record in caplog.records) == 10_000 - throttle.IN_ALL


@pytest.mark.parametrize("function", [talk, atalk])
@pytest.mark.parametrize("executor", ["local", "asyncio", "process"])
def test_the_filter_names_the_job_on_its_lines(cluster, caplog, executor, function):
    caplog.handler.addFilter(log_filter := JobLogFilter())
    try:
        with cluster.scheduler(executor=executor) as scheduler:
            job = scheduler.schedule(SchedulerJob.call(function).options(retry=Retry(delay=0)))
            scheduler.wait(job.id, PATIENCE)
        LOG.warning("outside")
    finally:
        caplog.handler.removeFilter(log_filter)

    lines = [(r.name == __name__, r.job_id, r.job_function, r.job_attempt) for r in caplog.records]
    named = (job.id, job.func_name)
    assert sorted(lines[:-1]) == [(False, *named, 1), (True, *named, 1), (True, *named, 2)]
    assert lines[-1] == (True, "-", "-", "-")
