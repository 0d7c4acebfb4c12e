"""Sentry's own logging integration is enough to report failures."""

import logging
import os
import time

import pytest
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration

from mistral_sched import JobFailed, Retry, SchedulerJob, current_job
from tests.support.engines import PATIENCE

pytestmark = pytest.mark.stores("sqlite")


class InMemory(sentry_sdk.Transport):
    def __init__(self):
        super().__init__()
        self.events = []

    def capture_envelope(self, envelope):
        self.events += filter(None, [envelope.get_event()])


@pytest.fixture
def events():
    transport = InMemory()
    client = sentry_sdk.Client(
        transport=transport,
        default_integrations=False,
        integrations=[LoggingIntegration(event_level=logging.ERROR)],
    )
    sentry_sdk.get_global_scope().set_client(client)
    yield transport.events
    sentry_sdk.get_global_scope().set_client(None)
    client.close()


def look_up(card):
    raise KeyError(card)


def charge(card):
    try:
        look_up(card)
    except KeyError as error:
        raise ValueError(f"no card {card}") from error


def dawdle():
    while not current_job().should_stop:
        time.sleep(0.01)


def crash():
    os._exit(3)


def run_all(cluster, jobs, **options):
    with cluster.scheduler(**options) as scheduler:
        for job in jobs:
            with pytest.raises(JobFailed):
                scheduler.wait(scheduler.schedule(job).id, PATIENCE)


def grouping(event):
    """What Sentry groups by: each exception's class and stack or, with no stack, its message."""
    return [
        (each["type"], [(frame["module"], frame["function"]) for frame in frames] or each["value"])
        for each in event["exception"]["values"]
        for frames in [each.get("stacktrace", {}).get("frames", [])]
    ]


@pytest.mark.parametrize("executor", ["local", "asyncio", "process"])
def test_a_failure_arrives_with_its_exception_and_its_stack(cluster, events, executor):
    jobs = [SchedulerJob.call(charge, card).options(retry=Retry(2, delay=0)) for card in (1, 2)]

    run_all(cluster, [*jobs, SchedulerJob.call(look_up, 3)], executor=executor)

    first, second, other = map(grouping, events)
    assert first == second != other
    assert [(kind, stack[-1]) for kind, stack in first] == [
        ("KeyError", (__name__, "look_up")),
        ("ValueError", (__name__, "charge")),
    ]
    raised = events[0]["exception"]["values"][-1]
    assert raised["value"] == "no card 1"
    assert "raise ValueError" in raised["stacktrace"]["frames"][-1]["context_line"]
    assert events[0]["extra"]["job_function"] == f"{__name__}.charge"


class Lapsed:
    def save(self):
        return os.environ["TOKEN"]

    def restore(self, saved):
        raise PermissionError("the token has lapsed")


def test_no_event_has_the_request_context(cluster, events, monkeypatch):
    monkeypatch.setenv("TOKEN", token := os.urandom(8).hex())
    run_all(cluster, [SchedulerJob.call(charge, 1)], context=Lapsed())
    [event] = events
    assert grouping(event)[0][1][-1] == (__name__, "restore")
    assert token not in str(event)


def complain():
    sentry_sdk.init(
        transport=InMemory(), integrations=[LoggingIntegration(event_level=logging.ERROR)]
    )
    logging.getLogger(__name__).error("the child's own SDK has this")


def test_what_a_child_has_sent_is_not_sent_again(cluster, events, caplog):
    with cluster.scheduler(executor="process") as scheduler:
        scheduler.wait(scheduler.schedule(SchedulerJob.call(complain)).id, PATIENCE)
    assert (events, caplog.messages) == ([], ["the child's own SDK has this"])


def test_failures_that_raise_nothing_are_grouped_by_their_cause(cluster, events):
    jobs = [
        SchedulerJob.call(dawdle).options(timeout=0.05),
        SchedulerJob.call(crash),
        SchedulerJob(func_name=f"{__name__}.renamed"),
    ]

    run_all(cluster, jobs * 2, executor="process", max_deliveries=1)

    groups = [*map(grouping, events)]
    assert groups[:3] == groups[3:]
    assert [kind for [(kind, _)] in groups[:3]] == ["TimeoutError", "JobCrashed", "JobUnloadable"]
