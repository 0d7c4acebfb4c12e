"""The store with two tables, driven by hand."""

import pytest
import sqlalchemy as sa

from mistral_sched import SchedulerJob
from mistral_sched.records import Edit
from mistral_sched.stores.queries import Filter
from tests.support.databases import host_engine  # noqa: F401
from tests.support.manual import ManualClock, ManualEngine, manual_client
from tests.support.rows import statements
from tests.support.servers import connect


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def client(url, clock):
    made = []

    def client(scheduler_type="default", **options):
        made.append(manual_client(url, clock, scheduler_type=scheduler_type, **options))
        return made[-1]

    yield client
    for each in made:
        each.stop()


@pytest.fixture
def engine(url, clock):
    made = []

    def engine(scheduler_type="default", **options):
        made.append(ManualEngine(url, clock, scheduler_type=scheduler_type, **options))
        return made[-1]

    yield engine
    for each in made:
        each.stop()


def job(after=0, **options):
    return SchedulerJob(after, func_name="os.getpid", **options)


def in_legacy_table(url):
    with connect(url) as connection:
        return connection.scalar(sa.text("SELECT count(*) FROM delayed_calls"))


def test_a_poll_hands_over_more_jobs_than_a_batch_however_late_they_are_due(url, client, engine):
    client("legacy").schedule_many([job(3600 * n) for n in range(1, 8)])
    engine(batch_size=2).find_work()
    assert (in_legacy_table(url), len(client().list_jobs())) == (0, 7)


def test_a_heartbeat_finds_only_a_legacy_job_that_is_due_soon(url, clock, client, engine):
    default = engine(fixed_delay=3600)
    default.turn()
    client("legacy").schedule(job(60))
    clock.sleep(5)
    assert (default.turn(), in_legacy_table(url)) == (False, 1)
    for _ in range(10):
        clock.sleep(5)
        default.turn()
    assert in_legacy_table(url) == 0
    clock.sleep(6)
    assert default.turn()


def test_an_engine_of_another_queue_leaves_legacy_jobs(url, client, engine):
    client("legacy").schedule(job())
    assert (engine(queues=["mail"]).turn(), in_legacy_table(url)) == (False, 1)


@pytest.mark.parametrize(("old", "new"), [("default", "legacy"), ("legacy", "default")])
def test_an_edit_reaches_a_job_that_has_moved_since_it_was_read(url, client, engine, old, new):
    user = client(old)
    [read] = user.store.get([user.schedule(job(5)).id])
    engine(new).find_work()
    assert in_legacy_table(url) == (new == "legacy")
    assert user.store.change([Edit(read, None)], wait=True) == {read.id}
    assert user.list_jobs() == []


@pytest.mark.parametrize("in_transaction", [False, True])
def test_cancelling_a_legacy_job_leaves_a_record(client, host_engine, in_transaction):  # noqa: F811
    stored, user = client("legacy").schedule(job(60)), client(finished_job_retention=60)
    with host_engine.begin() as session:
        assert user.cancel(stored.id, session=session if in_transaction else None)
    assert [(each.id, each.outcome) for each in user.history()] == [(stored.id, "cancelled")]


@pytest.mark.parametrize("order", ["run_at", "id"])
def test_pages_give_each_job_of_both_tables_once(client, order):
    users = client("legacy"), client()
    ids = {users[n % 2].schedule(job(1 + n // 3 * 0.123457)).id for n in range(9)}
    found, after = [], None
    while True:
        jobs, after = users[1].store.find(Filter(), 2, order=order, after=after, whole=True)
        found += [each.id for each in jobs]
        if after is None:
            break
    assert sorted(found) == sorted(ids)


def test_a_legacy_engine_names_the_jobs_and_schedules_that_it_cannot_run(client, caplog):
    urgent = client().schedule(job(60, priority=1))
    client().add_recurring("nightly", job(), cron="@daily")

    client("legacy").store.purge(10)

    assert urgent.id in caplog.text
    assert "the schedule nightly" in caplog.text


def test_an_idle_poll_looks_at_the_legacy_table_once_and_a_heartbeat_adds_nothing(clock, engine):
    default = engine()
    default.turn()

    with statements() as seen:
        for _ in range(6):
            clock.sleep(5)
            default.stay_alive()
            default.queue.poller.run_once()
    sent = [sql for sql in map(str, seen) if "delayed_calls" in sql and "scheduled_jobs" not in sql]
    assert len(sent) <= 1
