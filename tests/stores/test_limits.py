"""Limits, on engines that run by hand."""

import math
from dataclasses import replace

import pytest

from mistral_sched import InvalidJob, Limit, Retry, SchedulerJob, current_job
from mistral_sched.controls import Quota
from mistral_sched.records import Capture
from mistral_sched.stores.survey import Search
from mistral_sched.testing import ManualScheduler
from tests.support.manual import ManualClock, ManualEngine, manual_client

pytestmark = pytest.mark.any_store
on_sqlite = pytest.mark.stores("sqlite")

ONE = Limit("acme", concurrent=1)
seen = []
during = []


@pytest.fixture(autouse=True)
def _forget():
    seen.clear()
    during.clear()


def note(value):
    seen.append(value)
    while during:
        during.pop()()


def fail_once(value):
    note(value)
    if current_job().attempt == 1:
        raise RuntimeError("the first attempt")


def job(value, limit=ONE, function=note, **controls):
    return SchedulerJob(func_name=function, func_args={"value": value}, limit=limit, **controls)


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def start(url, clock):
    engines = []

    def start(**options):
        engines.append(ManualEngine(url, clock, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.crash()


def settle(*engines, turns=6):
    for _ in range(turns):
        for engine in engines:
            engine.turn()


def test_a_slot_is_held_across_engines_and_queues_until_its_job_ends(start):
    one, two = start(), start(queues="default,other")
    one.scheduler.schedule(job("first"))

    def try_to_start_more():
        two.scheduler.schedule_many([job("second"), job("third", queue="other"), job("free", None)])
        settle(two, turns=3)
        seen.append("first ends")

    during.append(try_to_start_more)
    settle(one, turns=1)
    settle(one, two)

    assert seen[:3] == ["first", "free", "first ends"]
    assert sorted(seen[3:]) == ["second", "third"]


def test_a_waiting_job_holds_no_worker_and_shows_its_limit(start):
    engine = start()
    scheduler = engine.scheduler
    stored = scheduler.schedule_many(job(n) for n in range(5))
    engine.stay_alive()
    engine.find_work()

    assert engine.queue.busy == 1
    last = scheduler.get(stored[-1].id)
    assert (last.state, last.queue, last.limit, last.owner) == ("waiting", "default", ONE, None)
    assert len(scheduler.store.find(Search(queue="default"), 10).jobs) == 5
    counts = {(t.queue, t.stage): t.jobs for t in scheduler.store.census(100).tallies}
    assert counts == {("default", "running"): 1, ("default", "blocked"): 4}


def test_jobs_start_oldest_first_within_a_priority(start):
    engine = start()
    engine.scheduler.schedule_many([job("a"), job("b"), job("urgent", priority=5), job("c")])
    settle(engine)

    assert seen == ["urgent", "a", "b", "c"]


def test_a_rate_holds_over_any_span_and_is_used(url, start, clock):
    engine = start()
    manual_client(url, clock).schedule_many(job(n, Limit("api", rate=2, per=10)) for n in range(5))
    counts = []
    for pause in (0, 9, 1, 9, 1):
        clock.sleep(pause)
        settle(engine, turns=2)
        counts.append(len(seen))

    assert (counts, seen) == ([2, 2, 4, 4, 5], [0, 1, 2, 3, 4])


def test_a_retry_frees_its_slot_and_counts_against_the_rate(start, clock):
    engine, limit = start(), Limit("acme", concurrent=1, rate=2, per=10)
    retried = job("retried", limit, fail_once, retry=Retry(2, delay=1))
    engine.scheduler.schedule_many([retried, job("next", limit)])
    settle(engine, turns=3)
    clock.sleep(2)
    settle(engine, turns=3)
    assert seen == ["retried", "next"]

    clock.sleep(8)
    settle(engine, turns=3)
    assert seen == ["retried", "next", "retried"]


def test_a_dead_engines_slot_comes_back_with_its_job(start, clock):
    dead, peer = start(), start()
    dead.scheduler.schedule_many([job("first"), job("second")])
    dead.stay_alive()
    dead.find_work()
    [run] = dead.engine.captures.valid()
    assert dead.engine.limits.admit(run.capture, run.controls.limit)
    settle(peer, turns=2)
    assert seen == []

    for _ in range(5):
        clock.sleep(4)
        settle(peer, turns=2)
    assert seen == ["first", "second"]


def test_cancelling_the_job_that_had_the_room_lets_the_next_start(start, clock):
    engine = start()
    first, _ = engine.scheduler.schedule_many([job("first"), job("second")])
    engine.stay_alive()
    assert engine.scheduler.cancel(first.id)
    for _ in range(3):
        clock.sleep(1)
        settle(engine, turns=1)

    assert seen == ["second"]


def test_no_way_of_capturing_goes_round_the_limit(start):
    """As when a worker is sent the same jobs by two engines."""
    engine = start()
    ids = [stored.id for stored in engine.scheduler.schedule_many(job(n) for n in range(2))]
    captures = engine.scheduler.store.claim(engine.engine.node_id, ids, 0)
    engine.queue.submit(engine.queue.hold(sorted(captures), engine.clock.now))
    during.append(engine.run_job)
    engine.run_job()
    assert seen == [0]

    settle(engine)
    assert seen == [0, 1]


def test_keys_and_schedules_work_with_a_limit(start, clock):
    engine = start()
    keyed = [job(n, key="k", serial=True) for n in range(3)]
    keyed += [job(name, key="d", if_waiting="skip") for name in ("kept", "skipped")]
    engine.scheduler.schedule_many(keyed)
    engine.scheduler.add_recurring("n", job("tick"), every=5)
    settle(engine, turns=10)
    clock.sleep(5)
    settle(engine, turns=3)

    assert [value for value in seen if value != "kept"] == [0, 1, 2, "tick"]
    assert len(seen) == 5


def test_a_job_due_much_later_is_found_with_no_sweep(url, start, clock):
    engine = start(fixed_delay=3600)
    client = manual_client(url, clock)
    client.schedule(job("later", run_after=100))
    for _ in range(27):
        clock.sleep(4)
        engine.turn()

    assert seen == ["later"]


@pytest.mark.stores("sqlite", "postgresql", "mysql")
def test_a_sweep_finds_a_job_whose_wake_up_was_lost(url, start, clock, monkeypatch):
    engine, client = start(), manual_client(url, clock)
    engine.turn()
    monkeypatch.setattr(client, "_left_unowned", lambda _: None)  # it dies after the commit
    client.schedule(job("found"))
    settle(engine, turns=2)

    assert seen == ["found"]


def test_a_limited_job_whose_code_was_missing_is_revived(start, monkeypatch):
    first = start()
    stored = first.scheduler.schedule(job("late", function=f"{__name__}.deployed_later"))
    settle(first, turns=2)
    assert first.scheduler.get(stored.id).state == "failed"

    monkeypatch.setitem(globals(), "deployed_later", note)
    settle(start(), turns=3)
    assert seen == ["late"]


def test_an_idle_limit_leaves_nothing_behind(start, clock):
    engine = start()
    engine.scheduler.schedule(job("ran"))
    for _ in range(20):
        clock.sleep(4)
        engine.turn()

    assert (seen, engine.scheduler.store.admission.notes("", 1e17, 10)) == (["ran"], [])


@on_sqlite
def test_the_manual_scheduler_honours_a_rate(url):
    with ManualScheduler(url) as manual:
        manual.schedule_many(job(n, Limit("api", concurrent=1, rate=2)) for n in range(5))
        ran = [manual.run_due()]
        for pause in (0.5, 0.5, 1):
            manual.advance(pause)
            ran.append(manual.run_due())

    assert ran == [2, 0, 2, 1]


@on_sqlite
@pytest.mark.parametrize(
    "bad",
    [
        "acme",
        Limit("acme"),
        Limit("", concurrent=1),
        Limit("x" * 251, concurrent=1),
        *(Limit("acme", concurrent=n) for n in (0, -1, 1.5, True, math.inf, "3")),
        *(Limit("acme", rate=n) for n in (0, -1, math.nan)),
        *(Limit("acme", rate=1, per=n) for n in (0, -1, math.inf, math.nan, None)),
    ],
)
def test_a_bad_limit_is_refused(url, clock, bad):
    client = manual_client(url, clock)
    with pytest.raises(InvalidJob, match=r"(?i)limit"):
        client.schedule(job(0, bad))

    assert client.list_jobs() == []


@on_sqlite
def test_what_has_no_limits_refuses_them_by_name(url, clock):
    with pytest.raises(InvalidJob, match="legacy scheduler has no limit"):
        manual_client(url, clock, scheduler_type="legacy").schedule(job(0))
    with pytest.raises(InvalidJob, match="50 characters"):
        manual_client(url, clock).schedule(replace(job(0), queue="q" * 51))

    client = manual_client(url, clock)
    client.store.admission = None
    with pytest.raises(InvalidJob, match="no limits or pauses"):
        client.schedule(job(0))


def test_a_capture_that_lapses_under_a_live_owner_is_stolen(start, clock):
    owner, thief = start(), start()
    stored = owner.scheduler.schedule(job("stolen"))
    assert owner.scheduler.store.claim(owner.engine.node_id, [stored.id], 0)
    for _ in range(16):
        clock.sleep(4)
        owner.membership.run_once()
        thief.turn()

    assert seen == ["stolen"]


@on_sqlite
def test_room_that_was_promised_in_vain_comes_back_under_a_steady_flow(start, clock):
    limits, limit = start().engine.limits, Quota("acme", 3, None, 1)
    assert limits.promise(limit, 2).jobs == 2
    for _ in range(4):
        clock.sleep(1)
        limits.take_back(limit, limits.promise(limit, 1).jobs)

    assert limits.promise(limit, 3).jobs == 3


@on_sqlite
def test_a_full_engine_leaves_a_limited_job_to_a_peer(start):
    full, idle = start(in_memory_workers=1, fixed_delay=3600), start(fixed_delay=3600)
    full.scheduler.schedule(job("later", run_after=3600))
    settle(full, idle, turns=2)  # and with that, their sweeps are done
    full.scheduler.schedule(job("holds the worker", None))
    full.scheduler.schedule(job("limited"))
    full.stay_alive()
    idle.turn()

    assert seen == ["limited"]


@on_sqlite
def test_engines_do_not_wake_each_other_for_a_limit_with_no_room(start, monkeypatch):
    engines = [start(queues=queue) for queue in "ab"]
    limit, hints = Limit("api", rate=1, per=3600), []
    engines[0].scheduler.schedule_many(job(0, limit, queue=queue) for queue in "aab")
    settle(*engines)
    for engine in engines:
        monkeypatch.setattr(engine.scheduler.store, "announce", hints.append)
    settle(*engines)

    assert (seen, hints) == ([0], [])


@on_sqlite
def test_a_stopping_engine_leaves_wake_ups_to_its_peers(url, start, clock):
    engine = start()
    engine.engine.close()
    manual_client(url, clock).schedule(job("for a peer"))
    before = engine.scheduler.store.admission.notes("", 1e17, 10)
    engine.stay_alive()

    assert engine.scheduler.store.admission.notes("", 1e17, 10) == before != []


@on_sqlite
def test_limited_jobs_start_as_soon_as_their_queue_is_resumed(start):
    engine = start()
    engine.scheduler.pause_queue("default")
    engine.scheduler.schedule(job("resumed"))
    settle(engine, turns=2)
    engine.scheduler.resume_queue("default")
    engine.turn()

    assert seen == ["resumed"]


@on_sqlite
def test_a_start_that_a_slow_write_delays_keeps_its_place(start, clock, monkeypatch):
    slow, quick = start(), start()
    limit, admission = Quota("api", None, 1, 1), slow.scheduler.store.admission
    swap, answers = admission.swap, []

    def admit(engine, job_id):
        capture = Capture(job_id, "me", 1, 0, 0, None)
        answers.append((job_id, bool(engine.engine.limits.admit(capture, limit))))

    def slow_swap(old, new):
        swapped = swap(old, new)
        if not answers:
            clock.sleep(1.5)
            admit(quick, "quick")
        return swapped

    monkeypatch.setattr(admission, "swap", slow_swap)
    admit(slow, "slow")

    assert answers == [("quick", False), ("slow", True)]
