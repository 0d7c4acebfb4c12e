"""Schedules that are changed or removed, or whose function is missing for a while."""

from datetime import datetime, timedelta, timezone

import pytest

from mistral_sched import InvalidJob, SchedulerJob, current_job
from mistral_sched.records import Schedule
from mistral_sched.rules import schedules as rules
from mistral_sched.stores import schedules
from mistral_sched.stores.base import Changes
from mistral_sched.testing import ManualScheduler
from tests.support.manual import ManualClock, ManualEngine

pytestmark = pytest.mark.any_store

HOUR = 3600
SIX = datetime(2030, 5, 8, 6, tzinfo=timezone.utc)
ran = []


def note():
    ran.append(current_job().id)


NOTE = SchedulerJob(func_name=f"{__name__}.note")
MISSING = SchedulerJob(func_name=f"{__name__}.deployed_later")


@pytest.fixture
def manual(url):
    ran.clear()
    with ManualScheduler(url, now=SIX - timedelta(seconds=10)) as manual:
        yield manual


@pytest.fixture
def roll_back(url, manual, monkeypatch):
    def roll_back():
        monkeypatch.setitem(globals(), "deployed_later", note)
        engine = ManualEngine(url, ManualClock(manual.now.timestamp()))
        for _ in range(4):
            engine.turn()
        engine.stop()

    return roll_back


def tick(manual, times=1):
    for _ in range(times):
        manual.advance(manual.list_recurring()[0].next_run_at - manual.now)
        manual.run_due()


@pytest.mark.parametrize(
    ("catch_up", "later", "runs"),
    [(True, 600, 1), (True, 5 * HOUR, 1), (False, 30, 1), (False, 600, 0)],
)
def test_ticks_that_lacked_their_code_are_missed_ticks(manual, roll_back, catch_up, later, runs):
    manual.add_recurring("n", MISSING, every=HOUR, catch_up=catch_up)
    tick(manual, 4)
    assert "deployed_later" in manual.list_recurring()[0].error
    assert len(manual.list_jobs("failed")) == 1
    manual.advance(later)

    roll_back()

    assert (len(ran), manual.list_jobs()) == (runs, [])
    tick(manual)
    assert manual.list_recurring()[0].error is None


@pytest.mark.parametrize(("removed", "runs"), [(False, 1), (True, 0)])
def test_runs_that_an_older_version_kept_do_not_flood(
    manual, roll_back, monkeypatch, removed, runs
):
    monkeypatch.setattr(schedules, "_BATCH", 2)
    with monkeypatch.context() as older:
        older.setattr(schedules, "drop_missed_runs", lambda *_: None)
        manual.add_recurring("n", MISSING, every=HOUR)
        tick(manual, 6)
        if removed:
            manual.remove_recurring("n")
    assert len(manual.list_jobs("failed")) == 6

    roll_back()

    assert len(ran) == runs


@pytest.mark.parametrize("then", ["it ticks", "it is removed"])
def test_a_run_that_was_asked_for_is_no_missed_tick(manual, roll_back, then):
    manual.add_recurring("n", MISSING, every=HOUR, catch_up=False)
    asked_for = [manual.run_recurring("n").id for _ in range(2)]
    tick(manual, 2)
    manual.advance(600)
    if then == "it is removed":
        manual.remove_recurring("n")

    roll_back()

    assert sorted(ran) == asked_for


def test_a_missed_run_is_not_dropped_for_a_tick_that_never_was(manual, roll_back):
    manual.add_recurring("n", MISSING, cron="0 6 * * *")
    tick(manual)
    manual.advance(13 * HOUR)
    manual.add_recurring("n", MISSING, cron="0 6,18 * * *")

    roll_back()

    assert len(ran) == 1


def test_a_missed_run_is_dropped_once_a_later_one_has_run(manual, roll_back):
    manual.add_recurring("n", MISSING, every=HOUR)
    tick(manual)
    manual.add_recurring("n", NOTE, every=HOUR)
    tick(manual)

    roll_back()

    assert (len(ran), manual.list_jobs()) == (1, [])


def test_removing_a_schedule_drops_its_unloadable_run_and_no_other_job(manual):
    manual.add_recurring("n", MISSING, every=HOUR)
    manual.add_recurring("other", MISSING, every=HOUR)
    manual.schedule(MISSING)
    tick(manual)

    manual.remove_recurring("n")

    assert len(manual.list_jobs("failed")) == 2


@pytest.mark.parametrize(
    "times",
    [{"cron": "0 6,18 * * *"}, {"cron": "0 6 * * *", "timezone": "Asia/Kolkata"}, {"every": HOUR}],
    ids=str,
)
def test_a_change_of_times_keeps_a_tick_that_is_due(manual, times):
    manual.add_recurring("n", NOTE, cron="0 6 * * *")
    manual.advance(30)

    for runs in (1, 0):  # each engine of the deploy adds it
        manual.add_recurring("n", NOTE, **times)
        assert manual.run_due() == runs


def test_an_interval_is_refused_a_zone_but_one_that_was_stored_ticks(manual):
    with pytest.raises(InvalidJob, match="drop timezone, or use cron"):
        manual.add_recurring("n", NOTE, every=HOUR, timezone="Europe/Oslo")
    manual.add_recurring("n", NOTE, every=HOUR)
    [old] = manual.store.read(Schedule)
    manual.store.decide(
        ["schedule/n"], lambda _: Changes(put=[old._replace(timezone="Asia/Tokyo")])
    )
    tick(manual)
    manual.advance(HOUR - 1)

    manual.add_recurring("n", NOTE, every=HOUR)
    manual.advance(1)
    manual.run_due()

    assert len(ran) == 2


@pytest.mark.parametrize("added_again", ["before it ends", "and run", "afterwards"])
def test_a_removed_schedules_run_is_not_the_last_run_of_a_new_one(manual, added_again):
    manual.add_recurring("n", NOTE, every=HOUR)
    manual.reschedule(manual.run_recurring("n").id, run_after=10)
    manual.remove_recurring("n")
    if added_again != "afterwards":
        manual.add_recurring("n", NOTE, every=HOUR)
    own = manual.run_recurring("n").id if added_again == "and run" else None
    manual.advance(10)
    manual.run_due()

    manual.add_recurring("n", NOTE, every=HOUR)

    last_run = manual.list_recurring()[0].last_run
    assert (last_run and last_run.id) == own
    tick(manual)
    assert manual.list_recurring()[0].last_run.id == ran[-1]


def test_a_tick_that_has_read_the_old_schedule_makes_no_run_of_it(manual):
    store = manual.store
    manual.add_recurring("n", MISSING, every=HOUR)
    manual.advance(HOUR)
    old = schedules.read(store, "n")
    [captured] = store.capture("engine", [old.id], 0, from_anyone=True)

    manual.add_recurring("n", NOTE, every=HOUR)

    assert not store.change([rules.tick(captured, old, manual.now.timestamp())])
    assert (manual.run_due(), len(ran), manual.list_jobs()) == (1, 1, [])


def test_a_tick_is_no_job_for_users(manual):
    manual.add_recurring("n", NOTE, every=HOUR)
    tick_id = schedules.read(manual.store, "n").id

    assert manual.get(tick_id) is None
    assert not manual.cancel(tick_id)
    assert not manual.reschedule(tick_id, 0)
    assert manual.cancel_all(queue="default") == 0
    tick(manual)
    assert len(ran) == 1
