"""Keys and backlogs: trouble with one key delays no other, and cost does not grow with size."""

from datetime import datetime, timezone

import pytest

from mistral_sched import SchedulerJob
from mistral_sched.engine import holds
from mistral_sched.records import Edit, State
from mistral_sched.stores.base import Unowned
from mistral_sched.stores.queries import Filter
from mistral_sched.stores.sql import schema
from tests.support.manual import ManualClock, ManualEngine, manual_client
from tests.support.rows import analyze, rows_read
from tests.support.servers import connect

on_servers = pytest.mark.stores("postgresql", "mysql")
seen = []


@pytest.fixture(autouse=True)
def _forget():
    seen.clear()


def note(value=None):
    seen.append(value)


def job(value=None, function=note, **controls):
    return SchedulerJob(func_name=function, func_args={"value": value}, **controls)


@pytest.fixture
def engine(url):
    engine = ManualEngine(url, ManualClock())
    yield engine
    engine.crash()


@pytest.fixture
def transaction(url):
    with connect(url).execution_options(isolation_level="READ COMMITTED") as connection:
        yield connection


def turns(engine, count):
    for _ in range(count):
        engine.turn()


@on_servers
def test_an_open_cancel_of_one_keys_job_delays_no_other_key(engine, transaction):
    jobs = [job(f"{key}{n}", key=key, serial=True) for key in "ab" for n in range(2)]
    stored = engine.scheduler.schedule_many(jobs)
    assert engine.scheduler.cancel(stored[1].id, session=transaction)
    turns(engine, 3)
    assert sorted(seen) == ["a0", "b0", "b1"]

    transaction.rollback()
    turns(engine, 2)
    assert seen[3:] == ["a1"]


@on_servers
def test_a_replacement_waits_for_the_fate_of_a_locked_job(engine, transaction):
    old = engine.scheduler.schedule(job("old", key="k", run_after=60))
    assert engine.scheduler.cancel(old.id, session=transaction)
    new = engine.scheduler.schedule(job("new", key="k", if_waiting="replace", run_after=60))
    transaction.rollback()
    engine.turn()

    assert [(j.id, j.blocked) for j in engine.scheduler.list_jobs()] == [(new.id, False)]


@pytest.mark.any_store
def test_jobs_that_lacked_their_code_are_merged_when_they_are_revived(url, engine, monkeypatch):
    missing = job("ran", f"{__name__}.deployed_later", key="k", if_waiting="skip")
    for _ in range(7):
        engine.scheduler.schedule(missing)
        turns(engine, 2)
    assert len(engine.scheduler.list_jobs("failed")) == 7

    monkeypatch.setitem(globals(), "deployed_later", note)
    restarted = ManualEngine(url, engine.clock)
    turns(restarted, 3)
    restarted.stop()
    assert seen == ["ran"]


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("own", [True, False])
def test_an_urgent_job_goes_next_behind_more_jobs_than_fit_in_memory(url, own):
    clock = ManualClock()
    engine = ManualEngine(url, clock, max_in_memory_jobs=8, batch_size=8, in_memory_workers=1)
    scheduler = engine.scheduler if own else manual_client(url, clock)
    scheduler.schedule_many([job("plain", run_after=1)] * 40)
    scheduler.schedule(job("urgent", priority=100, run_after=2))
    clock.sleep(2)
    engine.turn()
    engine.crash()

    assert seen[0] == "urgent"


@pytest.mark.stores("sqlite")
def test_a_sweep_goes_on_from_where_it_stopped(url, engine, monkeypatch):
    keys = [f"key-{n}" for n in range(10)]
    engine.scheduler.schedule_many(
        job(key=key, serial=True, run_after=60) for key in keys for _ in range(2)
    )
    engine.stay_alive()  # its first heartbeat sweeps every key
    with connect(url) as sql:  # as when an engine dies just after each first job
        sql.execute(schema.jobs.delete().where(schema.jobs.c.state == 0))

    monkeypatch.setattr(holds, "names_per_step", lambda _: 4)

    def released_by_a_heartbeat():
        engine.stay_alive()
        return sorted(stored.key for stored in engine.scheduler.list_jobs() if not stored.blocked)

    assert [released_by_a_heartbeat() for _ in range(3)] == [keys[:4], keys[:8], keys]


@on_servers
def test_the_many_jobs_of_one_key_are_not_read_through(url, engine):
    first, *_ = engine.scheduler.schedule_many([job(key="k", serial=True)] * 5000)
    store = engine.scheduler.store
    analyze(url)
    assert store.change([Edit(*store.get([first.id]), None)])

    assert rows_read(store, lambda: holds.KeyStep(store).run(["k"])) < 100
    assert not engine.scheduler.list_jobs(limit=1)[0].blocked


@on_servers
def test_another_queues_backlog_is_not_read_through(url, engine):
    client, store = manual_client(url, engine.clock), engine.scheduler.store
    client.schedule_many([job(queue="unserved")] * 5000)
    engine.clock.sleep(1)
    client.schedule(job())
    analyze(url)
    me, taken = engine.engine.node_id, []

    def take():
        taken.extend(store.take(me, "default", Unowned(0, 2e9), 10))

    assert rows_read(store, take) < 100
    assert len(taken) == 1
    client.stop()


@on_servers
def test_a_sweep_reads_no_more_as_keys_grow(url, engine):
    jobs = (job(key=str(n // 2), serial=True, run_after=60) for n in range(6000))
    engine.scheduler.schedule_many(jobs)
    store = engine.scheduler.store
    analyze(url)

    def sweep():
        page = store.find(Filter(states=(State.HELD_KEY,)), 20, order="key")
        assert not holds.KeyStep(store).neglected([held.key for held in page.jobs])

    assert rows_read(store, sweep) < 500


@pytest.mark.stores("sqlite")
def test_a_search_for_new_jobs_begins_where_the_last_one_did(url, engine, monkeypatch):
    """What lies before may be finished jobs that a long snapshot keeps in PostgreSQL's index."""
    client, store = manual_client(url, engine.clock), engine.scheduler.store
    hints, spans, claim = [], [], store.claim
    engine.turn()
    searched_at = engine.clock.now
    monkeypatch.setattr(client.store.notifier, "send", hints.append)
    monkeypatch.setattr(store, "claim", lambda *args: spans.append(args[2].since) or claim(*args))

    client.schedule(job("new"))
    engine.clock.sleep(3)  # the hint is late
    engine.engine.on_hint(hints.pop())
    engine.find_work()
    assert engine.run_job()
    assert spans == [pytest.approx(searched_at, abs=1)]

    client.schedule(job("old", run_at=datetime(2000, 1, 1, tzinfo=timezone.utc)))
    engine.engine.on_hint(hints.pop())
    engine.find_work()
    assert engine.run_job()
    assert seen == ["new", "old"]


@pytest.mark.any_store
@pytest.mark.parametrize(("if_waiting", "left"), [("skip", "plain"), ("replace", "keyed")])
def test_a_plain_job_in_the_same_call_counts_as_waiting(engine, if_waiting, left):
    jobs = [job("plain", key="k"), job("keyed", key="k", if_waiting=if_waiting)]
    engine.scheduler.schedule_many(jobs)
    turns(engine, 2)

    assert seen == [left]
