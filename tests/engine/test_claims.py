"""Due jobs that have no owner: who takes them, in what order, and with how many searches."""

import math

import pytest

from mistral_sched import SchedulerJob
from mistral_sched.engine import membership, queue
from mistral_sched.records import Edit
from mistral_sched.stores.sessions import Hint
from tests.support.manual import ManualClock, ManualEngine, manual_client

pytestmark = pytest.mark.any_store
seen = []


def note(name: str) -> None:
    seen.append(name)


def job(name, **options):
    return SchedulerJob.call(note, name).options(**options)


@pytest.fixture
def clock():
    seen.clear()
    return ManualClock()


@pytest.fixture
def start(url, clock):
    engines = []

    def start(**options):
        engines.append(ManualEngine(url, clock, **options))
        for engine in engines:
            engine.stay_alive()
            engine.find_work()
        return engines[-1]

    yield start
    for engine in engines:
        engine.crash()


@pytest.fixture
def client(url, clock):
    client = manual_client(url, clock)
    yield client
    client.stop()


def spy(monkeypatch, target, name):
    calls, method = [], getattr(target, name)
    monkeypatch.setattr(target, name, lambda *args: calls.append(args) or method(*args))
    return calls


def drain(engine):
    engine.engine.on_hint(Hint.JOBS)
    while engine.turn():
        pass


def in_turn(engines):
    return [e for e in engines if not e.membership.until_turn_in("default")]


def test_an_engine_takes_only_the_jobs_that_it_has_room_for(start, client):
    engine = start(in_memory_workers=2)
    client.schedule_many([job(f"job-{n}") for n in range(5)])
    engine.engine.on_hint(Hint.ARRIVED)
    engine.find_work()

    jobs = client.list_jobs()
    assert sorted((job.state, bool(job.owner)) for job in jobs) == [
        *[("running", True)] * 2,
        *[("waiting", False)] * 3,
    ]


def test_a_priority_passes_the_jobs_that_were_claimed_with_it_behind_them(start, client, clock):
    engine = start(in_memory_workers=1)
    for name, priority in {"first": 0, "second": 0, "urgent": 9}.items():
        client.schedule(job(name, priority=priority))
        clock.sleep(0.01)
    drain(engine)

    assert seen == ["urgent", "first", "second"]


@pytest.mark.parametrize("batch_size", [1, 3, 100])
@pytest.mark.parametrize("low_from", ["client", "engine"])
def test_jobs_pass_a_backlog_of_lower_priority(start, client, clock, batch_size, low_from):
    engine = start(in_memory_workers=1, batch_size=batch_size)
    scheduler = client if low_from == "client" else engine.scheduler
    scheduler.schedule_many([job("lowest", priority=-100, run_after=0.5)] * 8)
    for place, (name, priority) in enumerate({"low": -1, "plain": 0, "urgent": 1}.items()):
        client.schedule_many([job(name, priority=priority, run_after=0.6 + place / 10)] * 4)
    clock.sleep(1)
    drain(engine)

    assert seen == ["urgent"] * 4 + ["plain"] * 4 + ["low"] * 4 + ["lowest"] * 8
    assert not engine.queue.backlog.waits


def test_a_job_passes_more_low_ones_than_fit_in_memory(start, clock):
    engine = start(in_memory_workers=1, batch_size=1, max_in_memory_jobs=4)
    engine.scheduler.schedule_many([job("low", priority=-1, run_after=0.5)] * 12)
    engine.scheduler.schedule(job("plain", run_after=0.6))
    clock.sleep(1)
    drain(engine)

    assert seen == ["plain"] + ["low"] * 12


def test_a_priority_that_falls_due_passes_a_long_backlog(start, client, clock):
    engine = start(in_memory_workers=1, batch_size=1)
    client.schedule_many([job("plain")] * 20)
    engine.engine.on_hint(Hint.ARRIVED)
    engine.turn()
    client.schedule(job("urgent", priority=1, run_after=0.01))  # its hint is lost
    for _ in range(6):
        engine.turn()

    assert "urgent" in seen


def test_an_engines_own_jobs_and_a_clients_start_in_due_order(start, client, clock):
    engine = start(in_memory_workers=1, batch_size=1)
    names = [f"job-{n}" for n in range(6)]
    for number, name in enumerate(names):
        scheduler = engine.scheduler if number in (0, 3, 4) else client
        scheduler.schedule(job(name, run_after=1 + number / 10))
    clock.sleep(2)
    drain(engine)

    assert seen == names


def test_claimed_suspects_run_one_at_a_time(start, client):
    engine = start()
    ids = [stored.id for stored in client.schedule_many([job("suspect")] * 2)]
    crashes = {"crashes": engine.scheduler.settings.suspect_after_crashes}
    client.store.change([Edit(stored, crashes) for stored in client.store.get(ids)])
    engine.engine.on_hint(Hint.JOBS)
    engine.find_work()

    assert sorted((j.state, j.attempt) for j in client.list_jobs()) == [
        ("running", 1),
        ("waiting", 0),
    ]


def test_one_engine_looks_at_once_and_the_next_makes_up_for_it(start, client, clock, monkeypatch):
    engines = [start() for _ in range(3)]
    clock.sleep(membership._TURN / 2)
    searches = [spy(monkeypatch, engine.scheduler.store, "claim") for engine in engines]
    [stalled] = in_turn(engines)
    others = [engine for engine in engines if engine is not stalled]
    client.schedule(job("job"))
    for engine in others:
        engine.engine.on_hint(Hint.ARRIVED)
        engine.find_work()
    assert not any(searches)

    clock.sleep(membership._TURN)
    for engine in others:
        engine.find_work()
        engine.run_job()

    assert (seen, sum(map(len, searches))) == (["job"], 1)


def test_an_engine_with_no_room_passes_its_turn_on(start, client, clock, monkeypatch):
    engines = [start(in_memory_workers=1) for _ in range(2)]
    clock.sleep(membership._TURN / 2)
    [full] = in_turn(engines)
    [idle] = [engine for engine in engines if engine is not full]
    full.scheduler.schedule(job("keeps the worker"))
    monkeypatch.setattr(full.scheduler.store.notifier, "send", idle.engine.on_hint)

    client.schedule(job("job"))
    full.engine.on_hint(Hint.ARRIVED)
    idle.find_work()

    assert idle.run_job()
    assert seen == ["job"]


def test_a_job_that_was_locked_for_a_moment_is_soon_tried_again(start, clock, monkeypatch):
    engine = start()
    engine.scheduler.schedule(job("job", run_after=1))
    clock.sleep(1)
    with monkeypatch.context() as patch:
        patch.setattr(engine.scheduler.store, "capture", lambda *_: [])
        engine.find_work()
    clock.sleep(0.01)
    engine.find_work()

    assert engine.run_job()


def test_a_timer_that_is_about_to_fire_does_not_cost_each_new_job_a_capture(start, clock):
    engine = start()
    engine.scheduler.schedule(job("older", run_after=1))
    clock.sleep(1)
    new = engine.scheduler.schedule(job("new"))

    assert engine.scheduler.get(new.id).state == "running"


@pytest.mark.parametrize(("queues", "is_bounded"), [("default,other", True), ("default", False)])
def test_a_storm_of_failures_leaves_the_recorder_to_other_queues(start, queues, is_bounded):
    engine = start(queues=queues, batch_size=100)
    engine.scheduler.schedule_many([SchedulerJob(func_name="json.loads")] * 1000)
    failed = 0
    for _ in range(20):  # and none is recorded
        engine.find_work()
        while engine.run_job():
            failed += 1

    assert (failed < 10 * queue._STORM) == is_bounded


def test_idle_engines_share_a_clients_jobs_that_are_due_soon(start, client, clock, monkeypatch):
    engines = [start(in_memory_workers=2) for _ in range(3)]
    clock.sleep(membership._TURN / 2)
    [first], hints = in_turn(engines), [Hint.DUE_SOON]
    monkeypatch.setattr(first.scheduler.store.notifier, "send", hints.append)
    client.schedule_many([job("job", run_after=1)] * 7)
    for hint in hints:
        for engine in engines:
            engine.engine.on_hint(hint)
            engine.find_work()
    assert [len(engine.queue.timers) for engine in engines] == [2, 2, 2]

    clock.sleep(0.03)
    first.find_work()
    assert len(first.queue.timers) == 3


@pytest.mark.stores("postgresql")
def test_slow_heartbeats_search_all_jobs_only_now_and_then(start, clock, monkeypatch):
    engine = start()
    store, heartbeat, whole = engine.scheduler.store, engine.scheduler.store.heartbeat, []

    def slow_heartbeat(node, soon, since=-math.inf):
        whole.append(since == -math.inf)
        return heartbeat(node, soon, since)._replace(search_took=0.1)

    def beat(times):
        whole.clear()
        for _ in range(times):
            clock.sleep(5)
            engine.membership.run_once()
        return whole

    monkeypatch.setattr(store, "heartbeat", slow_heartbeat)
    assert beat(2) == [True, True]  # no hint could find an older job
    engine.engine._hints.works = True
    assert beat(7) == [False] * 5 + [True, False]

    store.register(store.nodes()[0]._replace(id="peer"))
    assert beat(1) == [False, True]


def test_outcomes_that_nobody_waits_for_do_not_slow_a_serial_chain(start, clock):
    engine, pauses = start(), 0
    for _ in range(40):
        engine.scheduler.schedule_many([job("plain")] * 5)
        while engine.run_job():
            pass
        began = clock.now
        engine.engine.recorder.hurry()  # as one serial job does
        engine.engine.recorder.run_once()
        pauses += clock.now > began

    assert pauses <= 3
