"""Listeners, the two that are shipped, and health()."""

import contextlib
import json
import threading

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry

from mistral_sched import (
    ConfigError,
    GiveUp,
    Listener,
    Retry,
    RetryAfter,
    SchedulerJob,
    create_scheduler,
    current_job,
)
from mistral_sched.calls import envelope
from mistral_sched.engine.maintenance import Maintenance
from mistral_sched.integrations.opentelemetry import TracingListener
from mistral_sched.integrations.prometheus import PrometheusListener
from mistral_sched.testing import ManualScheduler
from tests.support.manual import ManualClock, ManualEngine, manual_client
from tests.support.plain_jobs import succeed
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite")

seen = []


def fail():
    raise ValueError("no luck")


def note_trace():
    seen.append((trace.get_current_span().get_span_context().trace_id, baggage.get_baggage("who")))


class Tagging(Listener):
    attempts = None

    def headers(self):
        return {"tag": "\N{SNOWMAN}"}

    @contextlib.contextmanager
    def around(self, attempt):
        yield
        Tagging.attempts.append(attempt)


class Broken(Listener):
    def attach(self, *_):
        raise RuntimeError("broken")

    headers = around = count = attach


class Carrier:
    def __init__(self, value):
        self.value, self.restored = value, []

    def save(self):
        return self.value

    def restore(self, saved):
        self.restored.append(saved)
        return contextlib.nullcontext()


def run(scheduler, function):
    scheduler.wait(scheduler.schedule(SchedulerJob(func_name=function)).id, 30)


@pytest.mark.parametrize("scheduler_type", ["default", "legacy"])
def test_a_listener_sees_its_headers_and_a_broken_one_harms_nothing(url, scheduler_type, caplog):
    Tagging.attempts = []
    options = {"scheduler_type": scheduler_type, "listener_classes": [f"{__name__}.Tagging"]}
    with create_scheduler(url, listeners=[Broken()], fixed_delay=0.02, **options) as scheduler:
        run(scheduler, succeed)
    (attempt,) = Tagging.attempts
    assert attempt.func_name == "tests.support.plain_jobs.succeed"
    assert (attempt.number, attempt.outcome) == (1, "done")
    assert attempt.headers == {"tag": "\N{SNOWMAN}"}
    assert "The listener Broken failed" in caplog.text


@pytest.mark.parametrize("listeners", [[], [Tagging()]])
@pytest.mark.parametrize(
    "value",
    [None, "text", {}, {"a": 1}, {"mistral_sched.headers": 1}, {"mistral_sched.context": 1}],
)
def test_headers_leave_the_request_context_as_it_was(url, listeners, value):
    Tagging.attempts, carrier = [], Carrier(value)
    with create_scheduler(url, context=carrier, listeners=listeners) as scheduler:
        run(scheduler, succeed)
    assert carrier.restored == [value]


def test_a_reader_that_knows_nothing_of_headers_still_finds_the_context():
    assert json.loads(envelope.dump({"user": "ada"}, {"tag": "x"}))["user"] == "ada"


@pytest.mark.parametrize(
    "options", [{"listeners": [object()]}, {"listeners": 1}, {"listener_classes": ["no.Such"]}]
)
def test_what_is_no_listener_is_refused(url, options):
    with pytest.raises(ConfigError, match="listener"):
        create_scheduler(url, **options)


def test_metrics_follow_the_jobs(url):
    registry, clock = CollectorRegistry(), ManualClock()
    client = manual_client(url, clock)
    client.schedule(SchedulerJob(func_name=fail, retry=Retry(2, delay=5)))
    client.schedule_many([SchedulerJob(func_name="time.time", queue="unserved")] * 3)
    engine = ManualEngine(url, clock, listeners=[PrometheusListener(registry)])

    def value(name, **labels):
        return registry.get_sample_value(f"mistral_sched_{name}", labels)

    assert value("backlog_jobs", queue="default") == 1
    clock.sleep(2)
    engine.turn()
    assert value("job_lateness_seconds_sum", queue="default") == pytest.approx(2)
    clock.sleep(7)
    engine.turn()
    assert value("attempts_total", queue="default", outcome="retry") == 1
    assert value("attempts_total", queue="default", outcome="failed") == 1
    assert value("job_duration_seconds_count", queue="default") == 2
    assert (value("jobs_adopted_total"), value("jobs_stolen_total")) == (1, 0)
    assert [value("backlog_jobs", queue=queue) for queue in ("default", "unserved")] == [0, 3]
    with pytest.raises(ConfigError, match="share that one"):
        PrometheusListener(registry)


def test_metrics_tell_a_jobs_own_decisions_apart(url):
    registry = CollectorRegistry()
    with ManualScheduler(url, listeners=[PrometheusListener(registry)]) as manual:
        manual.schedule(SchedulerJob(func_name=decide, retry=Retry()))
        manual.run_due()
    counts = {
        outcome: registry.get_sample_value(
            "mistral_sched_attempts_total", {"queue": "default", "outcome": outcome}
        )
        for outcome in ("postponed", "gave_up", "retry", "failed", "interrupted")
    }
    assert counts == {"postponed": 1, "gave_up": 1, "retry": 0, "failed": 0, "interrupted": 0}


def decide():
    raise RetryAfter(0) if current_job().attempt == 1 else GiveUp("gone")


def test_the_series_of_each_served_queue_start_at_zero(url):
    registry = CollectorRegistry()
    listeners = [PrometheusListener(registry)]
    create_scheduler(url, queues={"mail": 1}, listeners=listeners).stop()

    def value(name, **labels):
        return registry.get_sample_value(f"mistral_sched_{name}", {"queue": "mail", **labels})

    for outcome in ("done", "failed", "retry", "interrupted", "cancelled"):
        assert value("attempts_total", outcome=outcome) == 0
    assert value("job_lateness_seconds_count") == value("job_duration_seconds_count") == 0


def fail_in_a_chain():
    try:
        fail()
    except ValueError as error:
        raise ConfigError("first line\nDetail: second line") from error


def overrun():
    current_job().scheduler.advance(2)


def test_a_span_names_its_operation_and_its_kind_of_error():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with ManualScheduler(listeners=[TracingListener(provider)], allowed_modules="*") as scheduler:
        for function, kind in [
            ("time.time", None),
            (fail, "ValueError"),
            ("sys.exit", "SystemExit"),
            (fail_in_a_chain, "mistral_sched.errors.ConfigError"),
            (overrun, "timeout"),
            ("no_such.function", "_OTHER"),
        ]:
            scheduler.schedule(SchedulerJob(func_name=function, timeout=1))
            scheduler.run_due()
            attributes = exporter.get_finished_spans()[-1].attributes
            assert attributes["messaging.operation.name"] == "process"
            assert attributes.get("error.type") == kind


def test_a_steal_is_counted(url):
    registry, clock = CollectorRegistry(), ManualClock()
    ManualEngine(url, clock, engine_timeout=999).scheduler.schedule(SchedulerJob(1, None, "a.b"))
    clock.sleep(100)
    ManualEngine(url, clock, engine_timeout=999, listeners=[PrometheusListener(registry)]).turn()
    assert registry.get_sample_value("mistral_sched_jobs_stolen_total") == 1


def test_a_trace_passes_from_a_client_to_the_engine(url):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    listeners, clock = [TracingListener(provider)], ManualClock()
    client = manual_client(url, clock, listeners=listeners)
    token = context.attach(baggage.set_baggage("who", "ada"))
    with provider.get_tracer("test").start_as_current_span("request") as request:
        client.schedule_many([SchedulerJob(func_name=note_trace), SchedulerJob(func_name=fail)])
    context.detach(token)
    seen.clear()

    ManualEngine(url, clock, listeners=listeners).turn()

    parent = request.get_span_context()
    _, good, bad = exporter.get_finished_spans()
    assert seen == [(parent.trace_id, "ada")]
    assert good.parent.span_id == bad.parent.span_id == parent.span_id
    assert (good.status.is_ok, bad.status.description) == (True, "ValueError: no luck")
    assert baggage.get_baggage("who") is None


@pytest.mark.stores("postgresql")
def test_health_and_metrics_follow_an_outage(url):
    registry = CollectorRegistry()
    options = {"heartbeat_interval": 0.05, "listeners": [PrometheusListener(registry)]}
    with Proxy(url) as proxy, create_scheduler(proxy.url, **options) as scheduler:
        assert scheduler.health().ok
        proxy.refuse()
        proxy.cut()
        wait_until(
            lambda: any("membership loop is failing" in p for p in scheduler.health().problems)
        )
        assert not scheduler.health()
        assert registry.get_sample_value("mistral_sched_store_errors_total") > 0
        proxy.resume()
        wait_until(scheduler.health)
    assert not scheduler.health().started


def test_health_names_a_stalled_loop(url, monkeypatch):
    free = threading.Event()
    monkeypatch.setattr(Maintenance, "run_once", lambda _: free.wait(60) and None)
    with create_scheduler(url, store_timeout=0.25) as scheduler:
        wait_until(
            lambda: any(
                "maintenance loop has been stalled" in p for p in scheduler.health().problems
            )
        )
        free.set()
        wait_until(scheduler.health)
