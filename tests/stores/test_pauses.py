"""Pausing queues and schedules."""

import pytest

from mistral_sched import InvalidJob, Limit, SchedulerError, SchedulerJob, create_scheduler
from mistral_sched.testing import ManualScheduler
from tests.support.manual import ManualClock, ManualEngine, manual_client

pytestmark = pytest.mark.any_store
seen = []


@pytest.fixture(autouse=True)
def _forget():
    seen.clear()


def note(value):
    seen.append(value)


def job(value, **controls):
    return SchedulerJob(func_name=note, func_args={"value": value}, **controls)


def test_a_pause_holds_on_every_engine_once_the_call_returns(url):
    options = {"heartbeat_interval": 0.2, "queues": "default,other"}
    client = create_scheduler(url, **options)
    with create_scheduler(url, **options) as engine:
        client.pause_queue("default")
        held = engine.schedule_many([job("plain"), job("limited", limit=Limit("a", rate=9))])
        engine.wait(engine.schedule(job("other", queue="other", run_after=0.1)).id, 30)
        assert seen == ["other"]

        client.resume_queue("default")
        for stored in held:
            engine.wait(stored.id, 30)
    client.stop()


def test_a_pause_stops_prefetched_jobs_and_outlasts_a_restart(url):
    clock = ManualClock()
    engine = ManualEngine(url, clock)
    stored = engine.scheduler.schedule(job("captured"))
    engine.scheduler.pause_queue("default")
    engine.scheduler.pause_queue("default")
    engine.turn()
    assert engine.scheduler.get(stored.id).attempt == 0
    engine.stop()

    engine = ManualEngine(url, clock)
    engine.find_work()
    engine.turn()
    assert seen == []

    manual_client(url, clock).resume_queue("default")
    engine.turn()
    assert seen == ["captured"]
    engine.stop()


@pytest.mark.slow
@pytest.mark.parametrize("crowd", ["limits", "pauses"])
def test_a_pause_holds_behind_a_thousand_others(url, crowd):
    clock = ManualClock()
    client = manual_client(url, clock)
    if crowd == "limits":
        limits = [Limit(f"customer-{n}", concurrent=1) for n in range(1010)]
        client.schedule_many([job("hook", queue="hooks", limit=limit) for limit in limits])
    else:
        for n in range(1010):
            client.pause_queue(f"customer-{n}")
    client.pause_queue("work")
    client.schedule(job("held", queue="work"))

    engine = ManualEngine(url, clock, queues="work")
    engine.find_work()
    engine.turn()
    assert seen == []

    client.resume_queue("work")
    engine.turn()
    assert seen == ["held"]
    engine.stop()


@pytest.mark.parametrize("meanwhile", ["beats", "dies", "is resumed"])
def test_a_pause_raises_only_if_a_live_engine_ignores_it(url, monkeypatch, meanwhile):
    clock, quick = ManualClock(), {"heartbeat_interval": 0.2, "engine_timeout": 1}
    engine = ManualEngine(url, clock, node_name="deaf", **quick)
    client = manual_client(url, clock, **quick)
    monkeypatch.setattr(engine.membership, "_obey_pauses", lambda paused: None)
    began = clock.now

    def sleep(seconds):
        clock.now += seconds
        if meanwhile != "dies" or clock.now < began + 0.2:
            engine.stay_alive()
        if meanwhile == "is resumed":
            client.resume_queue("default")

    monkeypatch.setattr(clock, "sleep", sleep)
    if meanwhile == "beats":
        with pytest.raises(SchedulerError, match=r"is stored, but .* its jobs: deaf"):
            client.pause_queue("default")
    else:
        client.pause_queue("default")
    monkeypatch.undo()
    engine.stop()


def test_a_paused_schedule_drops_its_ticks_and_can_be_run_by_hand(url):
    with ManualScheduler(url) as manual:
        manual.add_recurring("n", job("tick"), every=10)
        assert manual.pause_recurring("n")
        manual.add_recurring("n", job("changed"), every=10)
        manual.advance(25)
        assert (manual.run_due(), manual.list_recurring()[0].paused) == (0, True)

        next_run_at = manual.list_recurring()[0].next_run_at
        assert manual.run_recurring("n").state == "waiting"
        assert (manual.run_due(), manual.list_recurring()[0].next_run_at) == (1, next_run_at)

        assert manual.resume_recurring("n")
        assert manual.run_due() == 0
        manual.advance(5)
        assert (manual.run_due(), seen) == (1, ["changed", "changed"])

        manual.pause_recurring("n")
        manual.remove_recurring("n")
        answers = manual.pause_recurring("n"), manual.resume_recurring("n")
        assert (*answers, manual.run_recurring("n")) == (False, False, None)
        manual.add_recurring("n", job("again"), every=10)
        assert not manual.list_recurring()[0].paused


@pytest.mark.stores("sqlite")
def test_the_manual_scheduler_honours_a_paused_queue(url):
    with ManualScheduler(url) as manual:
        manual.pause_queue("mail")
        manual.schedule_many([job("mail", queue="mail"), job("default")])
        assert (manual.run_due(), seen) == (1, ["default"])
        manual.resume_queue("mail")
        assert manual.run_due() == 1


@pytest.mark.stores("sqlite")
def test_what_cannot_be_paused_is_refused_by_name(url):
    clock = ManualClock()
    with pytest.raises(InvalidJob, match="name of a queue"):
        manual_client(url, clock).pause_queue("No such/name")
    with pytest.raises(InvalidJob, match="legacy scheduler has no pauses"):
        manual_client(url, clock, scheduler_type="legacy").pause_queue("default")
