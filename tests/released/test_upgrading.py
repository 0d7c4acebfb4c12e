"""This version beside the released one, on one store."""

import contextlib
import uuid

import pytest

from mistral_sched import create_scheduler
from mistral_sched.cli import main
from mistral_sched.stores.sql import migrate
from mistral_sched.stores.sql.schema import REVISION
from tests.released import stored
from tests.released.release import COMMIT, PATIENCE, Release
from tests.support.engines import Cluster
from tests.support.journal import Journal
from tests.support.rabbitmq import started_rabbitmq
from tests.support.servers import connect
from tests.support.waiting import wait_until

# A broker and five processes start slowly on a busy machine.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

CLI = ("-m", "mistral_sched")
# No lease runs out on a busy machine, so a job that runs twice is a fault.
OPTIONS = {
    "fixed_delay": 0.25,
    "random_delay": 0,
    "heartbeat_interval": 0.25,
    "engine_timeout": 120,
    "captured_job_timeout": 120,
}
FILL = """
import sys
import mistral_sched
from mistral_sched.cli import main
from tests.released import stored

assert main(["db", "upgrade", "--connection", sys.argv[1]]) == 0
stored.fill(sys.argv[1])
print(mistral_sched.__file__)
"""
CLIENT = """
import itertools, sys, time
from mistral_sched import SchedulerJob, create_scheduler
from tests.support.journal import Journal

client, journal = create_scheduler(sys.argv[1]), Journal(".")
for n in itertools.takewhile(lambda _: not journal.is_open("enough"), itertools.count()):
    arguments = {"directory": str(journal.directory.absolute()), "name": f"old-{n}"}
    controls = {"key": "line", "serial": True} if n % 10 == 0 else {}
    job = SchedulerJob(n % 3 / 10, None, "tests.support.jobs.work", arguments, **controls)
    client.schedule(job)
    journal.record("scheduled", arguments["name"])
    time.sleep(0.02)
"""


@pytest.fixture
def release(tmp_path):
    with contextlib.closing(Release(tmp_path)) as release:
        yield release


@pytest.fixture
def released_url(release, empty_url):
    assert release.output(*CLI, "db", "upgrade", "--connection", empty_url) == "0001\n"
    return empty_url


@pytest.fixture(scope="module")
def rabbitmq():
    with started_rabbitmq() as server:
        yield server


def configure(directory, url, options):
    """Write a config file, and return the flag that names it."""
    options = dict(options)
    lines = ["[DEFAULT]", f"transport_url = {options.pop('transport_url', '')}"]
    lines += ["[database]", f"connection = {url}", "[scheduler]"]
    lines += [f"{name} = {value}" for name, value in options.items()]
    (directory / "released.conf").write_text("\n".join(lines))
    return "--config-file", "released.conf"


@pytest.mark.any_store
def test_what_the_release_wrote_opens_whole(release, empty_url):
    assert COMMIT in release.output("-c", FILL, empty_url)
    assert main(["db", "upgrade", "--connection", empty_url]) == 0

    stored.assert_every_job_runs(empty_url)


def roll(release, url, directory, options, roles):
    journal, flags = Journal(directory), configure(directory, url, options)

    def wait_for_more_jobs(on=None):
        seen = len(journal.events("end"))
        wait_until(
            lambda: sum(on in (None, e.pid) for e in journal.events("end")[seen:]) >= 5, PATIENCE
        )

    old = [release.start(*CLI, role, *flags) for role in roles]
    old_client = release.start("-c", CLIENT, url)
    wait_until(lambda: release.output(*CLI, "nodes", *flags).count("live") == len(roles), PATIENCE)
    wait_for_more_jobs()

    assert main(["db", "upgrade", "--connection", url]) == 0
    with Cluster(url, directory) as cluster:
        # The released processes run a new client's jobs, and then share them with new ones.
        names = [job.key for job in cluster.client.schedule_many(map(cluster.job, "abcde"))]
        for name in names:
            assert journal.wait_for("end", name).pid == old[-1].pid
        cluster.options = options
        new = [cluster.start(role=role) for role in roles]
        jobs = [cluster.job(f"new-{n}", run_after=n / 100) for n in range(100)]
        new[0].schedule_many(jobs[::2])
        cluster.client.schedule_many(jobs[1::2])
        journal.wait_for("end", "new-50")
        for process in old:
            process.terminate()
            assert process.wait(PATIENCE) == 0
        wait_for_more_jobs(on=new[-1].pid)
        journal.open_gate("enough")
        assert old_client.wait(PATIENCE) == 0
        cluster.drain()

        names += [*journal.counts("scheduled"), *(job.key for job in jobs)]
        assert journal.counts("start") == journal.counts("end") == dict.fromkeys(names, 1)
        assert cluster.client.list_jobs() == []


@pytest.mark.any_store
def test_engines_and_clients_are_upgraded_one_by_one(release, released_url, tmp_path):
    roll(release, released_url, tmp_path, OPTIONS, ["engine"])


@pytest.mark.stores("postgresql")
def test_workers_are_upgraded_one_by_one(release, released_url, tmp_path, rabbitmq):
    broker = {"transport_url": rabbitmq.transport_url, "broker_prefix": uuid.uuid4().hex}
    options = OPTIONS | broker | {"executor": "amqp", "resend_after": 1}
    roll(release, released_url, tmp_path, options, ["engine", "worker"])


def test_a_released_engine_never_runs_what_it_does_not_know(release, released_url, tmp_path):
    url, journal = released_url, Journal(tmp_path)
    flags = configure(tmp_path, url, OPTIONS)
    release.start(*CLI, "engine", *flags)
    with connect(url) as sql:
        wait_until(lambda: sql.exec_driver_sql("SELECT id FROM scheduler_nodes").all(), PATIENCE)
    migrate.upgrade(url)

    with Cluster(url, tmp_path) as cluster, connect(url) as sql:
        client = cluster.client
        jobs = client.schedule_many(cluster.job(n, run_after=3600) for n in ("control", "status"))
        for job, change in zip(jobs, ("""controls = '{"novel": 1}'""", "status = 99"), strict=True):
            update = f"UPDATE scheduled_jobs SET {change}, run_at = 1 WHERE id = '{job.id}'"
            sql.exec_driver_sql(update)
        wait_until(lambda: client.get(jobs[0].id).state == "failed", PATIENCE)
        client.schedule(cluster.job("plain"))
        journal.wait_for("end", "plain")

        assert journal.counts("start") == {"plain": 1}
        left = "SELECT status, attempt FROM scheduled_jobs WHERE run_at = 1 ORDER BY status"
        assert sql.exec_driver_sql(left).all() == [(2, 0), (99, 0)]  # 2 is open to a newer engine


def test_the_release_starts_again_only_after_a_downgrade(release, url):
    refused = release.run(*CLI, "engine", "--connection", url)
    assert refused.returncode == 1
    assert f"has schema {REVISION}, newer than this version's 0001" in refused.stderr
    client = create_scheduler(url)
    job = client.schedule(stored.job("kept"))
    client.stop()

    assert main(["db", "downgrade", "--connection", url]) == 0

    assert job.id in release.output(*CLI, "jobs", "list", "--connection", url)
