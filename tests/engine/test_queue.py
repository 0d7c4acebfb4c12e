"""Interleavings that real threads reach too rarely."""

import queue

import pytest

from mistral_sched import SchedulerJob
from mistral_sched.engine.intake import Intake
from mistral_sched.engine.pool import ThreadPool
from mistral_sched.stores.base import Unowned
from tests.support.manual import ManualClock, ManualEngine, manual_client


@pytest.mark.stores("sqlite")
def test_a_job_that_comes_back_waits_for_its_lost_attempt_to_end(url):
    """A trip through the legacy table resets the attempt, so the two would share a token."""
    clock = ManualClock()
    engine = ManualEngine(url, clock)
    job = engine.scheduler.schedule(SchedulerJob(func_name="time.time"))
    clock.sleep(31)
    ManualEngine(url, clock, scheduler_type="legacy").crash()  # it takes the expired job over
    engine.stay_alive()
    engine.find_work()
    assert engine.scheduler.get(job.id).state == "waiting"

    for _ in range(3):
        clock.sleep(1)
        engine.turn()
    assert engine.scheduler.get(job.id) is None


def test_a_job_submitted_before_the_workers_start_is_run():
    ran = queue.SimpleQueue()
    workers = ThreadPool(2, ran.put)
    workers.submit(["early"])
    workers.start()
    assert ran.get(timeout=30) == "early"
    workers.stop()


@pytest.mark.stores("sqlite")
def test_room_that_appears_while_it_is_being_asked_for_is_not_missed(url, monkeypatch):
    served = ManualEngine(url, ManualClock()).queue
    answers = iter([0, 1])  # a job ends between the first look and the request to be woken
    monkeypatch.setattr(served, "_room_in_pool", lambda: next(answers))
    assert served.room() == 1


@pytest.mark.stores("sqlite")
def test_an_evicted_engine_starts_nothing_until_it_has_rejoined(url):
    clock = ManualClock()
    engine, peer = ManualEngine(url, clock), ManualEngine(url, clock)
    for _ in range(5):
        clock.sleep(4)
        peer.stay_alive()
    assert len(peer.scheduler.store.nodes()) == 1

    job = engine.scheduler.schedule(SchedulerJob(func_name="time.time"))
    engine.find_work()
    assert not engine.run_job()
    assert engine.scheduler.get(job.id).attempt == 0

    engine.stay_alive()
    assert engine.turn()
    assert engine.scheduler.get(job.id) is None


@pytest.mark.stores("sqlite")
def test_the_end_of_a_tick_does_not_remove_a_schedule_that_has_changed_queues(url):
    clock = ManualClock()
    engine = ManualEngine(url, clock, queues="default,other")
    scheduler, other = engine.scheduler, engine.engine.queues["other"]
    scheduler.add_recurring("n", SchedulerJob(func_name="time.time"), every=1)
    clock.sleep(1)
    engine.find_work()
    assert engine.run_job()
    scheduler.add_recurring("n", SchedulerJob(func_name="time.time", queue="other"), every=1)
    clock.sleep(1)
    other.poller.run_once()
    other.run_once()
    assert not other.busy  # the engine still holds the first capture

    engine.record()
    clock.sleep(1)
    other.run_once()
    assert other.busy
    assert [schedule.name for schedule in scheduler.list_recurring()] == ["n"]


@pytest.mark.stores("sqlite")
def test_a_renewal_does_not_disown_a_job_whose_insert_is_under_way(url, monkeypatch):
    engine = ManualEngine(url, ManualClock())
    store, renewer = engine.scheduler.store, engine.engine.captures
    insert = store.insert

    def slow_insert(jobs):
        renewer.hurry()
        renewer.run_once()
        insert(jobs)

    monkeypatch.setattr(store, "insert", slow_insert)
    job = engine.scheduler.schedule(SchedulerJob(func_name="time.time"))
    assert [attempt.job.id for attempt in engine.engine.captures.valid()] == [job.id]


@pytest.mark.stores("sqlite")
def test_a_worker_starts_one_suspect_however_many_old_messages_come(url):
    clock = ManualClock()
    engine = ManualEngine(url, clock)
    client, store = manual_client(url, clock), engine.scheduler.store
    ids = [job.id for job in client.schedule_many([SchedulerJob(func_name="time.time")] * 3)]
    for _ in range(2):
        store.capture("a dead worker", ids, 0, from_anyone=True)
        store.take("a dead engine", "default", Unowned(0, clock.now), 3)

    intake = Intake(engine.queue)
    assert (len(intake.claim(ids[:2])), intake.claim(ids[2:])) == (1, [])
    assert len(client.list_jobs("running")) == 1
