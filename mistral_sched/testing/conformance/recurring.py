"""Recurring jobs."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from mistral_sched import Retry
from mistral_sched.testing import ManualScheduler
from mistral_sched.testing.waiting import wait_until

from . import jobs
from .controls import START, controlled, default_only, noting, pass_time
from .harness import HOUR, call, note, started

DAY = 24 * HOUR


def next_tick(scheduler):
    (schedule,) = scheduler.list_recurring()
    return schedule.next_run_at


def test_an_interval_does_not_drift_when_its_ticks_are_late(manual):
    manual.add_recurring("n", note(), every=timedelta(minutes=1))
    assert [pass_time(manual, seconds) for seconds in (59, 1, 70, 49, 1)] == [0, 1, 1, 0, 1]
    assert next_tick(manual) == START + timedelta(minutes=4)


def test_a_schedule_is_not_a_job(manual):
    manual.add_recurring("n", note(key="k"), every=60)
    assert manual.list_jobs() == []
    assert not manual.has_scheduled_jobs()
    assert not manual.has_scheduled_jobs(key="k")


def test_a_change_moves_the_next_tick_only_if_it_changes_the_times(manual, journal):
    manual.add_recurring("n", note("old"), every=60)
    manual.advance(30)
    manual.add_recurring("n", noting("new", queue="other"), every=60)
    pass_time(manual, 30)
    assert journal.values == ["new"]

    manual.add_recurring("n", note(), cron="0 9 * * *", timezone="Asia/Kolkata")
    assert next_tick(manual) == START + timedelta(hours=3.5)


def test_a_removed_schedule_ticks_no_more_and_leaves_its_runs(manual, journal):
    for name in ("a", "A", "a "):
        manual.add_recurring(name, controlled(jobs.fail, retry=Retry(attempts=2)), every=60)
    assert [manual.remove_recurring(name) for name in ("A", "A", "a ")] == [True, False, True]
    assert [schedule.name for schedule in manual.list_recurring()] == ["a"]
    pass_time(manual, 60)
    manual.remove_recurring("a")
    pass_time(manual, HOUR)
    assert journal.values == [1, 2]


def test_a_failed_run_does_not_stop_its_schedule(manual):
    manual.add_recurring("n", call(jobs.fail), every=60)
    assert [pass_time(manual, 60) for _ in range(2)] == [1, 1]
    assert len(manual.list_jobs("failed")) == 2


def test_each_run_is_merged_with_the_jobs_of_its_key(manual, journal):
    manual.add_recurring("n", noting("tick", serial=True, if_waiting="skip"), every=60)
    manual.schedule(noting("by hand", after=90))
    for _ in range(6):
        pass_time(manual, 30)
    assert journal.values == ["by hand", "tick", "tick"]


@pytest.mark.parametrize("times", [{"every": HOUR}, {"cron": "@hourly"}], ids=str)
@pytest.mark.parametrize("catch_up", [True, False])
def test_a_hundred_missed_ticks_make_one_run_or_none(manual, times, catch_up):
    manual.add_recurring("n", note(), catch_up=catch_up, **times)
    assert pass_time(manual, 100.5 * HOUR) == catch_up
    assert next_tick(manual) == START + timedelta(hours=101)
    assert pass_time(manual, HOUR / 2) == 1


@pytest.mark.parametrize(("late", "runs"), [(59, 1), (61, 0)])
def test_without_catch_up_a_tick_may_be_a_minute_late(manual, late, runs):
    manual.add_recurring("n", note(), cron="@daily", catch_up=False)
    assert pass_time(manual, DAY + late) == runs


def test_restarts_every_half_period_do_not_move_the_next_tick(url, journal):
    runs = []
    for halves in range(5):
        with ManualScheduler(url, now=START + halves * timedelta(seconds=30)) as restarted:
            restarted.add_recurring("n", note(), every=60)
            runs.append(restarted.run_due())
    assert runs == [0, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("cron", "since", "ticks"),
    [
        ("30 2 * * *", "03-30T12:00+01:00", "03-31T03:00+02:00 04-01T02:30+02:00"),
        ("30 2 * * *", "10-26T12:00+02:00", "10-27T02:30+02:00 10-28T02:30+01:00"),
        ("30 2 * * *", "10-27T02:10+01:00", "10-28T02:30+01:00"),
        ("30 * * * *", "03-31T01:00+01:00", "03-31T01:30+01:00 03-31T03:30+02:00"),
        (
            "30 * * * *",
            "10-27T02:00+02:00",
            "10-27T02:30+02:00 10-27T02:30+01:00 10-27T03:30+01:00",
        ),
    ],
    ids=["skipped", "repeated", "added in the repeat", "hourly, skipped", "hourly, repeated"],
)
def test_daylight_saving(url, journal, cron, since, ticks):
    with ManualScheduler(url, now=datetime.fromisoformat(f"2030-{since}")) as manual:
        manual.add_recurring("n", note(), cron=cron, timezone="Europe/Oslo")
        for tick in ticks.split():
            assert pass_time(manual, next_tick(manual) - manual.now) == 1
            local = manual.now.astimezone(ZoneInfo("Europe/Oslo"))
            assert local.isoformat(timespec="minutes") == f"2030-{tick}"


@default_only
def test_an_engine_ticks_from_its_timer_and_with_no_request_context(make, journal):
    scheduler = started(make(context=jobs.RequestContext(), heartbeat_interval=HOUR / 2))
    with jobs.RequestContext().restore({"token": "secret"}):
        scheduler.add_recurring("n", call(jobs.note_request), every=0.1)
    wait_until(lambda: len(journal.values) >= 3)
    assert journal.values[:3] == [None] * 3
