"""Controls that make no sense, or that the scheduler cannot honour, are refused by name."""

import math
from dataclasses import dataclass, fields, replace
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from mistral_sched import InvalidJob, Limit, Retry, SchedulerJob, create_scheduler


def job(**controls):
    return SchedulerJob(func_name="app.work", **controls)


@pytest.fixture
def client(manual_scheduler):
    yield manual_scheduler
    assert manual_scheduler.list_jobs() == manual_scheduler.list_recurring() == []


@pytest.mark.parametrize(
    ("field", "values"),
    {
        "retry": [3, {"attempts": 3}, Retry],
        "if_waiting": ["ignore", None, [], "skip", "replace"],  # the last two lack a key
        "serial": ["yes", 1, True],
        "priority": [-101, 101, 1.5, "1", True, None],
        "timeout": [0, -1, math.nan, math.inf, "5", True, timedelta(0)],
        "queue": ["", "Mail", "a,b", "a:1", "a\n", "q" * 65, None, b"mail"],
    }.items(),
)
def test_a_bad_control_is_named_with_its_job(client, field, values):
    for value in values:
        with pytest.raises(InvalidJob, match=f"^{field} ") as raised:
            client.schedule_many([job(), job(**{field: value}), job()])
        assert raised.value.index == 1
        with pytest.raises(InvalidJob, match=f"^{field} "):
            client.add_recurring("n", job(**{field: value}), every=1)


@pytest.mark.parametrize(
    ("field", "values"),
    {
        "attempts": [0, 1.5, True, None, 10**10],
        "delay": [-1, math.nan, "1", None, timedelta.max],
        "backoff": [0.5, math.inf, math.nan, "2", True],
        "max_delay": [-1, math.inf, "1"],
    }.items(),
)
def test_a_bad_retry_is_named(client, field, values):
    for value in values:
        with pytest.raises(InvalidJob, match=f"^retry.{field} "):
            client.schedule(job(retry=Retry(**{field: value})))


@pytest.mark.parametrize(
    ("field", "values"),
    {
        "name": ["", "a\n", "\ud800", "n" * 201, None, 1],
        "job": [job(run_after=1), job(run_at=datetime.fromisoformat("2030-01-01")), "app.work"],
        "cron": ["", "* * *", "60 * * * *", "0 0 30 2 *", "@reboot", "*/0 * * * *", "\0", 5, []],
        "every": [0, 0.09, -1, math.nan, math.inf, "1", True],
        "timezone": ["Mars/Olympus", "Europe", "../etc/passwd", "", "\0", None, Path("UTC")],
        "catch_up": ["no", None, 0],
    }.items(),
)
def test_a_bad_schedule_is_named(client, field, values):
    good = {"name": "n", "job": job(), "cron": None if field == "every" else "@daily"}
    for value in values:
        with pytest.raises(InvalidJob, match=f"(?i){field}"):
            client.add_recurring(**good | {field: value})


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        (lambda s: s.add_recurring("n", job()), "either cron or every"),
        (lambda s: s.add_recurring("n", job(), cron="@daily", every=1), "either cron or every"),
        (lambda s: s.remove_recurring(None), "name"),
        (lambda s: s.cancel(job()), "pass job.id"),
        (lambda s: s.reschedule("id"), "either run_after or run_at"),
        (lambda s: s.reschedule("id", 0, s.now), "either run_after or run_at"),
        (lambda s: s.reschedule("id", math.nan), "run_after"),
        (lambda s: s.reschedule("id", run_at=datetime.fromisoformat("2030-01-01")), "time zone"),
        (lambda s: s.purge(-1), "older_than"),
    ],
)
def test_a_bad_call_is_explained(client, mistake, expected):
    with pytest.raises(InvalidJob, match=expected):
        mistake(client)


def test_the_legacy_scheduler_refuses_each_control(tmp_path):
    legacy = create_scheduler(f"sqlite:///{tmp_path / 'jobs.db'}", scheduler_type="legacy")
    controls = {"retry": Retry(), "if_waiting": "skip", "serial": True}
    for field, value in (controls | {"priority": 1, "timeout": 1, "queue": "mail"}).items():
        with pytest.raises(InvalidJob, match=f"no {field}; use scheduler_type = default"):
            legacy.schedule_many([job(), job(key="k", **{field: value})])
    with pytest.raises(InvalidJob, match="no recurring jobs"):
        legacy.add_recurring("n", job(), every=1)
    assert legacy.list_jobs() == legacy.list_recurring() == []
    legacy.stop()


def test_a_value_is_refused_though_an_equal_one_of_another_type_was_taken(manual_scheduler):
    for good, bad in [
        ({"priority": 1}, {"priority": True}),
        ({"retry": Retry(2)}, {"retry": Retry(2.0)}),
        ({"limit": Limit("a", 1)}, {"limit": Limit("a", True)}),
    ]:
        manual_scheduler.schedule(job(**good))
        with pytest.raises(InvalidJob, match=next(iter(bad))):
            manual_scheduler.schedule(job(**bad))


@dataclass
class TenantsJob(SchedulerJob):
    tenant: str = ""


@pytest.mark.parametrize("cls", [SchedulerJob, TenantsJob])
def test_options_copies_every_field(cls):
    original = cls(**{field.name: object() for field in fields(cls)})

    assert original.options(key="new") == replace(original, key="new") != original
