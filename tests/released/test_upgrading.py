"""Upgrading a store that a release has written, or is still using, and going back to it."""

import contextlib
import time

import pytest

from mistral_sched import create_scheduler
from mistral_sched.cli import main
from mistral_sched.executors.kubernetes.pods import deployment_mark
from mistral_sched.records import Identity, LostNode, PausedQueue
from mistral_sched.stores.migrations import REVISION
from mistral_sched.stores.sql import migrate
from tests.migrations.common import before_each_write, command, describe, empty, layout
from tests.released import stored, stored_0002
from tests.released.release import COMMIT, COMMIT_0002, PATIENCE, Release
from tests.support.journal import Journal
from tests.support.manual import ManualClock, ManualEngine
from tests.support.servers import connect
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

CLI = ("-m", "mistral_sched")
COMMITS = {"0001": COMMIT, "0002": COMMIT_0002}
NAME = "caf\xe9 \N{PILE OF POO}"

# These scripts run in a release, with its own `tests`.
FILL = """
import sys
import mistral_sched
from tests.released import stored

if sys.argv[2] == "0002":
    from tests.released import stored_0002
    stored_0002.fill(sys.argv[1])
stored.fill(sys.argv[1])
print(mistral_sched.__file__)
"""
CHECK = """
import sys
from tests.released import stored, stored_0002

stored_0002.assert_all_holds(sys.argv[1])
stored.assert_every_job_runs(sys.argv[1])
"""
FILL_WITH_LIMITS = f"""
import sys
from mistral_sched import Limit
from tests.released.stored import job, refuse
from tests.support.manual import ManualClock, ManualEngine

url, clock, limit = sys.argv[1], ManualClock(), Limit({NAME!a}, concurrent=1)
ManualEngine(url, clock, node_name="lost").turn()
engine = ManualEngine(url, clock)
scheduler = engine.scheduler
scheduler.schedule(job("failed", 0, refuse, key="failed", limit=limit))
for _ in range(20):
    clock.sleep(3)
    engine.turn()
running = scheduler.schedule(job("running", 0, limit=limit))
engine.stay_alive()
engine.find_work()
assert scheduler.get(running.id).state == "running"
for name in ("first", "second"):
    scheduler.schedule(job(name, key="serial", serial=True, limit=limit))
scheduler.add_recurring({NAME!a}, job("run", 0, limit=limit, keep=600), every=1e6)
scheduler.run_recurring({NAME!a})
"""
DEPLOYMENT_LABEL = """
import sys
from types import SimpleNamespace
from mistral_sched import create_scheduler
from mistral_sched.executors.kubernetes.driver import KubernetesDriver

settings = SimpleNamespace(broker_prefix="prefix")
driver = SimpleNamespace(store=create_scheduler(sys.argv[1])._store, settings=settings)
print(KubernetesDriver._deployment(driver), end="")
"""
FROZEN_ENGINE = """
import contextlib, sys, time
from mistral_sched import SchedulerError
from tests.support.journal import Journal
from tests.support.manual import ManualClock, ManualEngine

engine, journal = ManualEngine(sys.argv[1], ManualClock()), Journal(".")
engine.turn()
journal.record("frozen", "engine")
while not journal.is_open("thaw"):
    time.sleep(0.02)
for _ in range(2):
    engine.clock.sleep(5)
    with contextlib.suppress(SchedulerError):
        engine.stay_alive()
"""
CLIENT = """
import itertools, sys, time
from mistral_sched import Limit, Retry, SchedulerError, create_scheduler
from tests.released.stored import job
from tests.support.journal import Journal

client, journal = create_scheduler(sys.argv[1]), Journal(".")
KINDS = {
    "plain": {},
    "keyed": {"key": "k"},
    "retried": {"retry": Retry(2)},
    "serial": {"key": "s", "serial": True},
    "limited": {"limit": Limit("acme", concurrent=100)},
}
for n in itertools.takewhile(lambda _: not journal.is_open("enough"), itertools.count()):
    for kind, options in KINDS.items():
        try:
            client.schedule(job(f"{kind}-{n}", 0, **options))
            journal.record("stored", f"{kind}-{n}")
        except SchedulerError:
            journal.record("refused", kind)
    try:
        client.pause_queue(f"queue-{n}")
        journal.record("paused", f"queue-{n}")
    except SchedulerError:
        journal.record("refused", "pause")
    journal.record("round", str(n))
    time.sleep(0.02)
"""


@pytest.fixture(params=COMMITS)
def revision(request):
    return request.param


@pytest.fixture
def release(tmp_path, revision):
    with contextlib.closing(Release(tmp_path, COMMITS[revision])) as release:
        yield release


@pytest.fixture
def released_url(release, empty_url):
    release.output(*CLI, "db", "upgrade", "--connection", empty_url)
    return empty_url


def upgrade(url):
    assert main(["db", "upgrade", "--connection", url]) == 0


def run_all(engine):
    """Return the names of the jobs that ran."""
    stored.calls.clear()
    while any(job.state != "failed" for job in engine.scheduler.list_jobs()):
        engine.clock.sleep(3)
        engine.turn()
    return [name for (name,) in stored.calls]


def test_the_revisions_make_the_tables_that_a_release_made(release, revision, released_url):
    def describe_tables():
        with connect(released_url) as connection:
            return describe(connection), layout(released_url)

    released = describe_tables()
    empty(released_url)
    migrate.upgrade(released_url, to=revision)
    assert describe_tables() == released


@pytest.mark.any_store
def test_what_a_release_wrote_opens_whole(release, revision, released_url):
    assert COMMITS[revision] in release.output("-c", FILL, released_url, revision)
    upgrade(released_url)

    if revision == "0002":
        stored_0002.assert_all_holds(released_url)
    stored.assert_every_job_runs(released_url)


@pytest.mark.any_store
@pytest.mark.parametrize("revision", ["0002"])
def test_limited_jobs_in_every_state_go_on(release, released_url):
    release.output("-c", FILL_WITH_LIMITS, released_url)
    upgrade(released_url)

    clock = ManualClock()
    clock.sleep(100)
    engine = ManualEngine(released_url, clock)
    scheduler = engine.scheduler
    assert [node.name for node in scheduler.store.read(LostNode)] == ["lost"]
    jobs = scheduler.list_jobs()
    assert [(job.queue, job.limit.name) for job in jobs] == [("default", NAME)] * 5
    assert sum(job.blocked for job in jobs) == 1

    ran = run_all(engine)
    assert sorted(ran) == ["first", "run", "running", "second"]
    assert ran.index("first") < ran.index("second")
    assert [job.key for job in scheduler.list_jobs()] == ["failed"]
    assert scheduler.list_recurring()[0].last_run.id == scheduler.history(recurring=NAME)[0].id
    engine.stop()


@pytest.mark.any_store
@pytest.mark.parametrize("revision", ["0002"])
def test_pods_keep_their_labels_both_ways(release, released_url):
    label = release.output("-c", DEPLOYMENT_LABEL, released_url)

    upgrade(released_url)
    with contextlib.closing(create_scheduler(released_url).store) as store:
        [identity] = store.read(Identity, ["deployment"])
    assert deployment_mark(identity.id, "prefix") == label

    if not released_url.startswith("etcd"):
        assert main(["db", "downgrade", "--connection", released_url]) == 0
        assert release.output("-c", DEPLOYMENT_LABEL, released_url) == label


@pytest.mark.any_store
def test_a_released_engine_must_stop_first(release, released_url, tmp_path, capsys):
    config = tmp_path / "released.conf"
    config.write_text("[scheduler]\nnode_name = veteran\nengine_timeout = 120\n")
    flags = ("--connection", released_url, "--config-file", config)
    engine = release.start(*CLI, "engine", *flags)
    wait_until(lambda: "veteran" in release.output(*CLI, "nodes", *flags), PATIENCE)

    status, _, error = command(capsys, "db", "upgrade", *flags)
    assert status == 1
    assert "live: engine veteran" in error

    engine.terminate()
    assert engine.wait(PATIENCE) == 0
    assert command(capsys, "db", "upgrade", *flags)[:2] == (0, f"{REVISION}\n")


def test_a_released_engine_that_was_frozen_does_not_come_back(release, released_url, tmp_path):
    journal = Journal(tmp_path)
    engine = release.start("-c", FROZEN_ENGINE, released_url)
    wait_until(lambda: journal.events("frozen"), PATIENCE)
    upgrade(released_url)

    journal.open_gate("thaw")
    assert engine.wait(PATIENCE) == 0

    with contextlib.closing(create_scheduler(released_url).store) as store:
        assert store.nodes() == []


@pytest.mark.parametrize("revision", ["0002"])
def test_a_released_client_stores_a_job_that_runs_or_gets_an_error(release, released_url, tmp_path):
    url, journal = released_url, Journal(tmp_path)

    def wait_for_a_whole_round(*_):
        seen = len(journal.events("round"))
        wait_until(lambda: len(journal.events("round")) >= seen + 2, PATIENCE)

    client = release.start("-c", CLIENT, url)
    wait_for_a_whole_round()
    # Elsewhere the upgrade is one transaction, for which the client waits.
    with before_each_write(wait_for_a_whole_round if url.startswith("mysql") else len):
        upgrade(url)
    wait_for_a_whole_round()
    journal.open_gate("enough")
    assert client.wait(PATIENCE) == 0

    assert set(journal.counts("refused")) >= {"retried", "serial", "limited", "pause"}
    engine = ManualEngine(url, ManualClock(time.time() + 60))
    assert {queue.name for queue in engine.scheduler.store.read(PausedQueue)} >= set(
        journal.counts("paused")
    )
    assert sorted(run_all(engine)) == sorted(journal.counts("stored"))
    assert engine.scheduler.list_jobs() == []
    engine.stop()


def test_a_release_starts_again_only_after_a_downgrade(release, revision, url):
    refused = release.run(*CLI, "engine", "--connection", url)
    assert refused.returncode == 1
    assert f"has schema {REVISION}, newer than this version's {revision}" in refused.stderr
    client = create_scheduler(url)
    job = client.schedule(stored.job("kept"))
    client.stop()

    assert main(["db", "downgrade", "--to", revision, "--connection", url]) == 0

    assert job.id in release.output(*CLI, "jobs", "list", "--connection", url)


@pytest.mark.parametrize("revision", ["0002"])
def test_after_a_downgrade_the_last_release_runs_every_kind_of_job(release, released_url):
    url = released_url
    release.output("-c", f"from tests.released.stored_0002 import fill; fill({url!r})")
    upgrade(url)
    stored.fill(url)

    assert main(["db", "downgrade", "--connection", url]) == 0

    release.output("-c", CHECK, url)
