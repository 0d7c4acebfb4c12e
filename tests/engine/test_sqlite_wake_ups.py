"""Engines on one SQLite file hear of jobs and crashes through pipes, or do without."""

import os
import subprocess
import sys

import pytest

from mistral_sched import SchedulerJob
from mistral_sched.testing import ManualScheduler
from tests.support.clusters import NO_HEARTBEATS, members, outlast_the_grace
from tests.support.engines import NEVER
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "jobs.db-engines"


def lasting(folder):
    """A starting engine first makes a probe, which it removes at once."""
    return {path for path in folder.glob("*") if not path.name.startswith("probe-")}


def pipes(folder):
    return sorted(path.suffix for path in lasting(folder))


def fork_and_stop_in_the_child(scheduler):
    if pid := os.fork():
        return os.waitpid(pid, 0)[1]
    scheduler.stop()
    os._exit(0)


def test_a_hint_alone_brings_a_clients_job(cluster, journal, host):
    cluster.start(**NO_HEARTBEATS)

    for name in ("first", "second"):  # the poll at the start may find the first
        cluster.client.schedule(cluster.job(name))
        journal.wait_for("end", name)
    with host.begin() as connection:
        cluster.client.schedule(cluster.job("in a transaction"), session=connection)
    journal.wait_for("end", "in a transaction")


def test_a_successor_restarts_a_killed_engines_job_and_clears_its_pipes(cluster, journal, folder):
    cluster.options |= NO_HEARTBEATS
    a = cluster.start()
    cluster.hold(a, "running")
    a.kill()

    b = cluster.start()

    assert journal.wait_for("start", "running", count=2).pid == b.pid
    wait_until(lambda: pipes(folder) == [".hints", ".lock"])
    journal.open_gate("running")
    b.stop(graceful=True)
    assert not folder.exists()


def test_a_child_that_ends_leaves_its_parents_pipes_alone(cluster, journal, url, folder):
    cluster.options |= NO_HEARTBEATS
    a, _ = cluster.start(queues="a"), cluster.start()
    wait_until(lambda: pipes(folder) == [".hints", ".hints", ".lock", ".lock"])
    before = members(url), lasting(folder)

    assert a.call(fork_and_stop_in_the_child) == 0

    outlast_the_grace()
    assert (members(url), set(folder.iterdir())) == before


def test_an_engine_with_no_lock_is_judged_by_its_heartbeats(cluster, url):
    cluster.options |= NO_HEARTBEATS
    cluster.start(session_locks=False)  # as a release without pipes registers
    cluster.start()

    outlast_the_grace()

    assert len(members(url)) == 2


def test_heartbeats_serve_where_the_folder_cannot_be_made(cluster, journal, folder):
    folder.write_text("in the way")
    cluster.options |= {"captured_job_timeout": NEVER, "fixed_delay": NEVER}
    a = cluster.start()
    cluster.client.schedule(cluster.job("running", gate="running"))
    journal.wait_for("start", "running")
    b = cluster.start()

    a.kill()

    assert journal.wait_for("start", "running", count=2).pid == b.pid
    assert folder.read_text() == "in the way"


def test_the_manual_scheduler_makes_no_pipes(url, folder):
    with ManualScheduler(url) as scheduler:
        scheduler.schedule(SchedulerJob(func_name="tests.support.plain_jobs.succeed"))
        assert scheduler.run_due() == 1
        assert not folder.exists()


@pytest.mark.slow
def test_an_engine_in_a_container_hears_of_jobs_and_is_seen_to_die(cluster, journal, url):
    """It shares the file system, and no process, network or IPC namespace."""
    container = ["unshare", "--user", "--map-root-user", "-pnif", "--mount-proc", "--kill-child"]
    if subprocess.run(f"{' '.join(container)} true", shell=True).returncode:
        pytest.skip("NOT TESTED: unshare cannot make namespaces here")
    cluster.options |= NO_HEARTBEATS
    variables = {f"OS_SCHEDULER__{name.upper()}": str(v) for name, v in cluster.options.items()}
    variables["OS_DATABASE__CONNECTION"] = url
    command = [*container, sys.executable, "-m", "mistral_sched", "engine"]
    with subprocess.Popen(command, env=os.environ | variables) as contained:
        try:
            for name in ("first", "second"):  # the poll at the start may find the first
                cluster.hold(cluster.client, name)
            peer = cluster.start()
        finally:
            contained.kill()

    assert journal.wait_for("start", "second", count=2).pid == peer.pid
