"""Expiry, where it depends on which of an engine's threads comes first."""

import pytest
from prometheus_client import CollectorRegistry

from mistral_sched import Limit, SchedulerJob
from mistral_sched.engine.hints import HintReceiver
from mistral_sched.integrations.prometheus import PrometheusListener
from mistral_sched.stores.sessions import Hint
from tests.support.rows import statements

pytestmark = pytest.mark.any_store
ran = []


def note(value):
    ran.append(value)


def job(value, **options):
    return SchedulerJob.call(note, value).options(**options)


@pytest.fixture(autouse=True)
def nothing_has_run():
    ran.clear()


def test_a_job_that_expires_after_its_capture_does_not_start(start_engine, clock, caplog):
    registry = CollectorRegistry()
    engine = start_engine(listeners=[PrometheusListener(registry)])
    stored = engine.scheduler.schedule(job("late", expire_after=1, keep=60))
    assert engine.scheduler.get(stored.id).state == "running"
    clock.sleep(1)

    engine.turn()

    [record] = engine.scheduler.history()
    assert (ran, record.outcome, record.attempt) == ([], "expired", 0)
    assert registry.get_sample_value("mistral_sched_jobs_expired_total") == 1
    assert engine.membership.report.take()["expired"] == 1
    assert f"1 job(s) of '{__name__}.note' expired" in caplog.text


@pytest.mark.parametrize("captured", [True, False])
def test_a_job_that_expires_with_a_slot_gives_its_rate_back(start_engine, clock, captured):
    engine, limit = start_engine(), Limit("api", rate=1, per=3600)
    engine.scheduler.schedule_many([job("late", limit=limit, expire_after=3), job(2, limit=limit)])
    engine.release()
    if captured:
        engine.find_work()
    clock.sleep(3)

    for _ in range(3):
        engine.turn()

    assert ran == [2]


def test_a_heartbeat_finds_what_expires_if_no_hint_comes(start_engine, client, clock):
    engine = start_engine(batch_size=2)
    engine.turn()
    client.schedule_many([job(n, queue="unserved", expire_after=4) for n in range(5)])
    engine.turn()
    clock.sleep(4)

    while engine.engine.expirer.run_once() == 0:
        pass

    assert client.list_jobs() == []


@pytest.mark.parametrize(("after", "hints"), [(5, 1), (3600, 0), (None, 0)])
def test_a_client_tells_only_of_a_job_that_expires_soon(client, after, hints):
    sent = []
    client.store.notifier.send = sent.append
    client.schedule_many([job(n, expire_after=after) for n in range(2)])
    assert sent.count(Hint.EXPIRING) == hints


@pytest.mark.stores("postgresql")
def test_nothing_is_searched_until_a_job_is_about_to_expire(start_engine, client):
    engine = start_engine()
    client.schedule_many([job(1, queue="unserved"), job(2, queue="unserved", expire_after=60)])
    engine.stay_alive()
    with statements() as sent:
        engine.engine.expirer.run_once()
    assert not sent


@pytest.mark.stores("postgresql")
def test_an_engine_that_begins_to_listen_leaves_the_search_to_its_heartbeat(start_engine):
    engine = start_engine()
    receiver = HintReceiver(engine.scheduler.store.notifier.listen, engine.engine.on_hint)
    receiver.run_once()
    receiver.finish()
    with statements() as sent:
        engine.engine.expirer.run_once()
    assert receiver.works
    assert not sent


@pytest.mark.stores("postgresql", "mysql")
def test_a_locked_job_expires_once_it_is_free(start_engine, host, clock):
    engine = start_engine()
    engine.scheduler.schedule(job(1, queue="unserved", expire_after=1))
    clock.sleep(1)
    with host.begin() as connection:
        connection.exec_driver_sql("SELECT id FROM scheduled_jobs FOR UPDATE")
        engine.engine.expirer.run_once()
        wait = engine.engine.expirer.run_once()
        assert 0 < wait < 1
    clock.sleep(wait)

    engine.engine.expirer.run_once()

    assert engine.scheduler.list_jobs() == []
