"""Finished jobs and groups, from the command line."""

import json

import pytest

from mistral_sched import SchedulerJob
from tests.support import plain_jobs as jobs

pytestmark = pytest.mark.any_store


@pytest.fixture
def run(cli, url):
    def run(*words, status=0):
        returned, out, err = cli(*words, "--connection", url)
        assert returned == status, err
        return " ".join((err if status else out).split())

    return run


@pytest.fixture
def clock(clock):
    clock.now = 4_000_000_000.0  # the command reads the real one, and records expire
    return clock


def test_finished_jobs_are_listed_in_pages_and_shown(run, start_engine):
    engine = start_engine()
    job = SchedulerJob(0, None, "json.loads", {"s": '{"to": "Zoë"}'}, key="k", keep=60)
    stored = engine.scheduler.schedule_many([job] * 3)
    engine.turn()

    listing = ("jobs", "list", "--state", "finished", "--json", "--limit", "2")
    first = json.loads(run(*listing))
    second = json.loads(run(*listing, f"--after={first['next']}"))
    assert [job["id"] for job in first["jobs"] + second["jobs"]] == [j.id for j in stored[::-1]]
    assert second["next"] is None
    assert stored[0].id in run("jobs", "list", "--state", "finished", "--function", "json.loads")
    assert stored[0].id not in run("jobs", "list", "--state", "finished", "--key", "other")
    shown = run("jobs", "show", stored[0].id)
    assert "state: done" in shown
    assert 'result: {"to": "Zoë"}' in shown
    assert "need --state finished" in run("jobs", "list", "--recurring", "n", status=1)


def test_groups_are_counted_before_they_are_changed(run, client, fail_a_job):
    fail_a_job(key="k")
    client.schedule_many([jobs.job(60, key="k")] * 2 + [jobs.job(60)])

    assert "add --key, --queue or --function" in run("jobs", "cancel-all", status=1)
    assert run("jobs", "cancel-all", "--key", "k", "--dry-run") == "Would cancel or stop 2 jobs."
    assert run("jobs", "retry-all", "--key", "k", "--dry-run") == "Would retry 1 job."
    assert len(client.list_jobs()) == 4
    assert run("jobs", "cancel-all", "--key", "k") == "Cancelled 2 jobs."
    assert run("jobs", "retry-all", "--function", f"{jobs.__name__}.fail") == "Retried 1 job."
    assert [job.state for job in client.list_jobs()] == ["waiting"] * 2
