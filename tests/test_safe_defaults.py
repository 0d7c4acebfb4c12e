"""No job goes to an unintended file, is dropped unasked, or passes for done when cancelled."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import celery
import pytest
from oslo_config import cfg

from mistral_sched import ConfigError, JobCancelled, create_scheduler
from mistral_sched.aio import create_async_scheduler
from mistral_sched.engine.maintenance import Maintenance
from mistral_sched.integrations.celery import register
from tests.support import plain_jobs
from tests.support.manual import manual_client
from tests.support.waiting import wait_until

YEAR = 365 * 86400


def with_celery(*connection, **options):
    return register(celery.Celery(set_as_current=False), *connection, **options)


def conf_naming(tmp_path, url):
    (tmp_path / "sched.conf").write_text(f"[database]\nconnection = {url}\n")
    conf = cfg.ConfigOpts()
    conf([], default_config_files=[str(tmp_path / "sched.conf")], use_env=False)
    return conf


@pytest.mark.parametrize("make", [create_scheduler, create_async_scheduler, with_celery])
def test_only_a_connection_that_is_left_out_means_the_file(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for unset in (None, ""):
        with pytest.raises(ConfigError, match="variable that is unset"):
            make(unset)
    assert list(tmp_path.iterdir()) == []

    made = make()
    getattr(made, "sync", made).list_jobs()
    assert (tmp_path / "mistral_sched.db").exists()


def test_with_a_conf_none_means_its_connection_and_never_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_scheduler(None, conf=conf_naming(tmp_path, "sqlite:///named.db")).list_jobs()
    for given, url in ((None, ""), ("", "sqlite:///named.db")):
        with pytest.raises(ConfigError, match="no database is named"):
            create_scheduler(given, conf=conf_naming(tmp_path, url))

    assert [path.name for path in tmp_path.glob("*.db")] == ["named.db"]


def test_an_empty_connection_flag_falls_back_on_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("OS_DATABASE__CONNECTION", "sqlite:///other.db")
    status, _, complaint = cli("submit", "app.work", "--connection", "")

    assert (status, list(tmp_path.iterdir())) == (1, [])
    assert "no store is named" in complaint


@pytest.mark.any_store
@pytest.mark.parametrize(("retention", "kept"), [(None, True), (2 * YEAR, True), (0, False)])
def test_a_failed_job_stays_unless_a_retention_has_passed(
    url, clock, fail_a_job, caplog, retention, kept
):
    job = fail_a_job()
    clock.sleep(YEAR)
    client = manual_client(url, clock, failed_job_retention=retention)
    Maintenance(client.store, client.settings).run_once()

    assert (client.get(job.id) is not None) == kept
    assert ("Purged 1 failed job(s), older than failed_job_retention" in caplog.text) != kept
    client.stop()


@pytest.mark.stores("sqlite")
def test_a_purge_on_request_is_logged(client, fail_a_job, caplog):
    fail_a_job()
    with caplog.at_level(logging.INFO):
        assert client.purge() == 1
    assert "Purged 1 failed job" in caplog.text


@pytest.mark.any_store
def test_waiting_for_a_job_that_is_recorded_as_cancelled_raises(url):
    scheduler = create_async_scheduler(url)
    client = scheduler.sync
    recorded, plain = client.schedule_many([plain_jobs.job(60, keep=60), plain_jobs.job(60)])
    assert client.cancel(recorded.id)
    assert client.cancel(plain.id)

    client.wait(plain.id, 0)
    with pytest.raises(JobCancelled):
        client.wait(recorded.id, 0)
    with pytest.raises(JobCancelled):
        asyncio.run(scheduler.wait(recorded.id, 0))
    client.stop()


def test_the_manual_scheduler_tells_a_cancelled_job_from_a_done_one(manual_scheduler):
    done, cancelled = manual_scheduler.schedule_many([plain_jobs.job(keep=60)] * 2)
    manual_scheduler.cancel(cancelled.id)

    manual_scheduler.wait(done.id)
    with pytest.raises(JobCancelled):
        manual_scheduler.wait(cancelled.id)


@pytest.mark.stores("sqlite")
def test_submit_fails_if_the_job_that_it_waits_for_is_cancelled(url, cli):
    client = create_scheduler(url)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: client.cancel(wait_until(client.list_jobs)[0].id))
        status, _, complaint = cli("submit", "a.b", "--connection", url, "--keep=60", "--wait=60")
    client.stop()

    assert status == 1
    assert "was cancelled" in complaint
