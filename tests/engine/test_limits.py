"""Limits, on engines that run by hand."""

import math

import pytest

from mistral_sched import InvalidJob, Limit, Retry, SchedulerJob, current_job
from mistral_sched.records import LimitUsage, PausedQueue, State
from mistral_sched.stores.base import Changes
from mistral_sched.stores.queries import Filter
from mistral_sched.testing import ManualScheduler
from tests.support.databases import engine_for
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
    assert len(scheduler.store.find(Filter(queues=("default",)), 10).jobs) == 5
    counts = {(t.queue, t.stage): t.jobs for t in scheduler.store.count(Filter(), 100).tallies}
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
    assert len(dead.engine.captures.valid()) == 1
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
    engine.release()
    captured = engine.scheduler.store.capture("a worker", ids, 0, from_anyone=True)

    assert [each.id for each in captured] == ids[:1]


def test_a_job_whose_engine_died_asks_its_rate_again(start, clock):
    dead, peer = start(), start()
    dead.scheduler.schedule(job("twice", Limit("api", rate=1, per=100)))
    dead.stay_alive()
    dead.find_work()
    dead.run_job()
    for _ in range(24):
        clock.sleep(4)
        peer.turn()
    assert seen == ["twice"]

    for _ in range(10):
        clock.sleep(4)
        peer.turn()
    assert seen == ["twice", "twice"]


def test_a_job_that_is_given_back_unstarted_uses_none_of_its_rate(start):
    engine = start()
    engine.scheduler.schedule(job("ran", Limit("api", rate=1, per=3600)))
    engine.stay_alive()
    engine.find_work()
    engine.queue.give_back_prefetched()
    settle(engine, turns=3)

    assert seen == ["ran"]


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
def test_a_heartbeat_finds_a_job_whose_wake_up_was_lost(url, start, clock, monkeypatch):
    engine, client = start(), manual_client(url, clock)
    engine.turn()
    monkeypatch.setattr(client.store.notifier, "send", lambda _: None)  # it dies after the commit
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
    store = engine.scheduler.store
    engine.scheduler.schedule_many([job("ran"), job("ran", Limit("api", rate=1))])
    settle(engine, turns=3)
    assert [row.name for row in store.read(LimitUsage)] == ["api"]

    for _ in range(20):
        clock.sleep(4)
        engine.turn()
    assert (seen, store.read(LimitUsage)) == (["ran", "ran"], [])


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
def test_the_legacy_scheduler_refuses_a_limit_by_name(url, clock):
    with pytest.raises(InvalidJob, match="legacy scheduler has no limit"):
        manual_client(url, clock, scheduler_type="legacy").schedule(job(0))


def test_the_longest_names_work_and_a_trailing_space_tells_limits_apart(start):
    queue, name = "q" * 64, "\N{GRINNING FACE}" * 249
    engine = start(queues=queue)
    limits = [Limit(name + end, rate=1, per=3600) for end in ("", " ", "", " ")]
    engine.scheduler.schedule_many(job(n, limit, queue=queue) for n, limit in enumerate(limits))
    settle(engine)

    assert sorted(seen) == [0, 1]


def test_a_capture_that_lapses_under_a_live_owner_is_stolen(start, clock):
    owner, thief = start(), start()
    stored = owner.scheduler.schedule(job("stolen"))
    owner.release()
    assert owner.scheduler.store.capture(owner.engine.node_id, [stored.id], 0, from_anyone=True)
    for _ in range(16):
        clock.sleep(4)
        owner.membership.run_once()
        thief.turn()

    assert seen == ["stolen"]


@pytest.mark.parametrize("limit", [ONE, Limit("api", rate=1, per=1)], ids=["concurrent", "rate"])
@pytest.mark.parametrize("trouble", ["paused", "stalled", "dead"])
def test_a_queue_that_does_not_use_its_slot_yields_it(start, clock, limit, trouble):
    other, engine = start(queues="other"), start()
    other.scheduler.schedule_many([job("stuck", limit, queue="other")] * 2)
    other.stay_alive()
    if trouble == "paused":
        engine.scheduler.store.decide((), lambda _: Changes(put=[PausedQueue("other", "1")]))
    elif trouble == "dead":
        other.find_work()
    engine.scheduler.schedule_many(job(n, limit) for n in range(3))
    for _ in range(30):
        clock.sleep(1)
        engine.turn()
        if trouble != "dead":
            other.membership.run_once()

    assert seen == [0, 1, 2]


def test_names_in_a_paused_queue_hold_up_no_others(start):
    engine = start(queues="default,hooks")
    engine.scheduler.pause_queue("hooks")
    limits = [Limit(f"c{n}", concurrent=3) for n in range(250)]
    engine.scheduler.schedule_many(job("paused", limit, queue="hooks") for limit in limits)
    engine.scheduler.schedule_many([job("shares", limits[0]), job("own")])
    settle(engine, turns=2)

    assert sorted(seen) == ["own", "shares"]


@pytest.mark.stores("sqlite", "postgresql", "mysql")
def test_names_share_a_transaction_and_take_turns(start, monkeypatch):
    engine, busy = start(), Limit("busy", concurrent=10_000)
    engine.stay_alive()
    store, decisions = engine.scheduler.store, []
    decide = store.decide
    monkeypatch.setattr(store, "decide", lambda *args: decisions.append(decide(*args)))
    engine.scheduler.schedule_many([job("busy", busy)] * 100)
    engine.scheduler.schedule_many(job(n, Limit(f"c{n}", concurrent=1)) for n in range(300))
    engine.release()

    assert len(store.find(Filter(states=(State.READY,)), None).jobs) == 400
    assert len(decisions) < 10


@pytest.mark.stores("postgresql", "mysql")
def test_a_job_that_a_caller_has_locked_holds_up_no_other(url, start, clock):
    engine = start()
    first, *rest = engine.scheduler.schedule_many(job(n) for n in range(4))
    engine.stay_alive()
    with engine_for(url) as host, host.connect() as connection:
        assert all(engine.scheduler.cancel(each.id, session=connection) for each in rest[:2])
        settle(engine)
        assert (seen, engine.scheduler.get(first.id)) == ([0, 3], None)
        connection.rollback()
    clock.sleep(1)
    settle(engine)

    assert seen == [0, 3, 1, 2]


def test_a_strict_job_holds_up_those_behind_it_until_it_is_cancelled(start):
    engine, strict, loose = start(), Limit("api", rate=1, per=3600), Limit("api", rate=9, per=3600)
    jobs = [job("first", strict), job("strict", strict), job("loose", loose)]
    stored = engine.scheduler.schedule_many(jobs)
    settle(engine)
    assert seen == ["first"]

    engine.scheduler.cancel(stored[1].id)
    settle(engine, turns=1)
    assert seen == ["first", "loose"]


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
        monkeypatch.setattr(engine.scheduler.store.notifier, "send", hints.append)
    settle(*engines)

    assert (seen, hints) == ([0], [])


@on_sqlite
def test_a_stopping_engine_leaves_limited_jobs_to_its_peers(url, start, clock):
    stopping, peer = start(), start()
    stopping.engine.close()
    manual_client(url, clock).schedule(job("for a peer"))
    stopping.stay_alive()
    peer.turn()

    assert seen == ["for a peer"]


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
def test_a_start_that_comes_long_after_the_release_keeps_its_place(start, clock):
    slow, quick, limit = start(), start(), Limit("api", rate=1, per=1)
    slow.scheduler.schedule(job("slow", limit))
    slow.stay_alive()
    slow.find_work()
    clock.sleep(1.5)
    quick.scheduler.schedule(job("quick", limit))
    settle(quick, turns=2)
    slow.turn()
    settle(quick, turns=2)
    assert seen == ["slow"]

    clock.sleep(1)
    settle(slow, quick, turns=2)
    assert seen == ["slow", "quick"]


@pytest.mark.parametrize("how", ["cancelled", "replaced by a client", "replaced at a heartbeat"])
def test_a_job_that_is_removed_before_it_starts_uses_up_no_rate(start, clock, url, how):
    engine, hourly = start(), Limit("api", rate=1, per=3600)
    first = engine.scheduler.schedule(job("first", hourly, key="k"))
    engine.release()
    second, store = job("second", hourly, key="k", if_waiting="replace"), engine.scheduler.store
    assert store.get([first.id])[0].state is State.READY
    if how == "cancelled":
        assert engine.scheduler.cancel(first.id)
    if how == "replaced at a heartbeat":
        store.insert(engine.scheduler._encode([second]))
        clock.sleep(5)
        engine.stay_alive()
    else:
        engine.scheduler.schedule(second)
    settle(engine)

    assert seen == ["second"]


def test_without_hints_an_engine_soon_finds_the_job_that_a_peer_released(start, clock):
    bystander, engine = start(queues="other"), start()
    engine.scheduler.schedule(job("limited", run_after=7))
    clock.sleep(5)
    settle(engine, bystander, turns=1)
    clock.sleep(2)
    bystander.release()
    engine.release()
    for _ in range(2):  # with no heartbeat
        clock.sleep(0.25)
        engine.find_work()
    engine.run_job()

    assert seen == ["limited"]


def test_without_hints_an_engine_looks_at_once_when_a_peer_was_first_to_a_rate(start, clock):
    bystander, engine = start(queues="other"), start()
    engine.scheduler.schedule_many(job(n, Limit("api", rate=1, per=1)) for n in range(2))
    settle(engine, turns=3)
    assert seen == [0]
    clock.sleep(1.1)
    bystander.engine.releaser.release_due()
    engine.release()
    engine.find_work()
    engine.run_job()

    assert seen == [0, 1]


@pytest.mark.stores("postgresql", "mysql")
def test_a_key_that_was_locked_is_settled_soon_after_with_no_heartbeat(start, clock, url):
    engine = start()
    old = engine.scheduler.schedule(job("old", None, key="k", run_after=60))
    with engine_for(url) as host, host.connect() as connection:
        assert engine.scheduler.reschedule(old.id, 90, session=connection)
        engine.scheduler.schedule(job("new", None, key="k", if_waiting="replace"))
        engine.release()
        connection.rollback()
    clock.sleep(0.3)
    engine.release()
    engine.find_work()
    engine.run_job()

    assert (seen, engine.scheduler.get(old.id)) == (["new"], None)
