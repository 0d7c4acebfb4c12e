"""An engine dies or stops, and its peers take over."""

import os
import signal
import time

import pytest

from mistral_sched import ConfigError
from tests.support import jobs
from tests.support.clusters import NO_HEARTBEATS, members, on_servers
from tests.support.engines import LEASE, NEVER, PATIENCE
from tests.support.waiting import wait_until


def fork_a_sleeper(_scheduler):
    if pid := os.fork():
        return pid
    time.sleep(PATIENCE)
    os._exit(0)


def identity(scheduler):
    return scheduler._engine.node_id


def test_lock_alone_tells_a_peer_to_restart_running_jobs_and_adopt_waiting_ones(
    cluster, journal, url
):
    cluster.options |= NO_HEARTBEATS
    a = cluster.start()
    cluster.hold(a, "running")
    later = a.schedule(cluster.job("later", run_after=600))
    b = cluster.start()
    _, survivor = members(url)
    soon = a.schedule(cluster.job("soon", run_after=2.5))

    a.kill()

    journal.wait_for("start", "running", count=2)
    assert journal.wait_for("start", "soon").time >= soon.run_at.timestamp()
    wait_until(lambda: cluster.client.get(later.id).owner == survivor)
    assert journal.runs("running") == [(a.pid, 1), (b.pid, 2)]
    assert journal.runs("soon") == [(b.pid, 1)]
    assert journal.runs("later") == []
    assert members(url) == [survivor]


def test_forked_child_does_not_keep_its_dead_parents_lock(cluster, journal):
    cluster.options |= NO_HEARTBEATS
    a = cluster.start()
    cluster.hold(a, "running")
    b = cluster.start()
    child = a.call(fork_a_sleeper)

    try:
        os.kill(a.pid, signal.SIGKILL)
        assert journal.wait_for("start", "running", count=2).pid == b.pid
    finally:
        os.kill(child, signal.SIGKILL)  # raises if it had not lived through it all


def test_engine_that_dies_together_with_its_watcher_is_noticed(cluster, journal, url):
    cluster.options |= NO_HEARTBEATS
    victims = [cluster.start(), cluster.start()]
    for number, victim in enumerate(victims):
        cluster.hold(victim, f"job-{number}")
    c = cluster.start()

    for victim in victims:
        victim.freeze()
    for victim in victims:
        victim.kill()

    journal.wait_for("start", count=4)
    assert [journal.runs(f"job-{n}")[1:] for n in (0, 1)] == [[(c.pid, 2)]] * 2
    assert len(members(url)) == 1


def test_newcomer_is_watched(cluster, journal):
    cluster.options |= NO_HEARTBEATS
    a, b = cluster.start(), cluster.start()
    cluster.hold(b, "running")

    b.kill()

    assert journal.wait_for("start", "running", count=2).pid == a.pid


def test_of_two_engines_with_one_name_only_the_dead_ones_jobs_move(cluster, journal, url):
    cluster.options |= {"node_name": "twin", "captured_job_timeout": NEVER}
    a, b = cluster.start(), cluster.start()
    cluster.hold(a, "of a")
    kept = [cluster.hold(b, "of b"), b.schedule(cluster.job("waiting", run_after=600))]
    before = [cluster.client.get(job.id).owner for job in kept]

    a.kill()
    journal.wait_for("start", "of a", count=2)

    assert [cluster.client.get(job.id).owner for job in kept] == before == members(url) * 2
    assert journal.runs("of a") == [(a.pid, 1), (b.pid, 2)]
    assert journal.runs("of b") == [(b.pid, 1)]


@pytest.mark.any_store
def test_two_peers_recover_a_hundred_jobs_and_restart_each_once(cluster, journal):
    cluster.options |= {"captured_job_timeout": NEVER, "engine_timeout": 2 * LEASE}
    a = cluster.start(in_memory_workers=100)
    stored = a.schedule_many(cluster.job(f"job-{n}", gate="all") for n in range(100))
    journal.wait_for("start", count=100)
    peers = [cluster.start(in_memory_workers=50) for _ in range(2)]  # so that it takes both

    a.kill()
    journal.wait_for("start", count=200)
    journal.open_gate("all")
    cluster.drain()

    assert journal.counts("start") == {job.key: 2 for job in stored}
    ends = {(event.pid, event.attempt) for event in journal.events("end")}
    assert ends == {(peer.pid, 2) for peer in peers}


@on_servers
def test_evicted_engine_drops_its_jobs_and_rejoins_with_a_lock_of_its_own(cluster, journal, url):
    cluster.options |= {"captured_job_timeout": NEVER}
    a = cluster.start(engine_timeout=NEVER)
    cluster.hold(a, "dropped", obedient=True)
    b = cluster.start()
    old, peer = members(url)

    a.freeze()
    journal.wait_for("start", "dropped", count=2)
    a.thaw()

    assert journal.wait_for("told to stop").pid == a.pid
    wait_until(lambda: a.call(identity) != old)  # its new row is there a moment sooner
    assert members(url) == [peer, a.call(identity)]
    cluster.hold(a, "afterwards")
    assert journal.runs("afterwards") == [(a.pid, 1)]

    journal.open_gate("dropped")
    b.stop(graceful=True)
    c = cluster.start(**NO_HEARTBEATS)
    a.kill()
    assert journal.wait_for("start", "afterwards", count=2).pid == c.pid
    assert peer not in members(url)


def test_stopping_engine_hands_over_its_waiting_jobs_and_keeps_its_running_one(
    cluster, journal, url
):
    cluster.options |= NO_HEARTBEATS
    a = cluster.start(in_memory_workers=1)
    cluster.hold(a, "running")
    b = cluster.start()
    waiting = a.schedule(cluster.job("waiting", run_after=1))

    a.terminate()

    assert journal.wait_for("start", "waiting").time >= waiting.run_at.timestamp()
    assert a.alive
    journal.open_gate(jobs.EVERY_GATE)
    assert a.wait() == 0
    cluster.drain()
    assert journal.runs("waiting") == [(b.pid, 1)]
    assert journal.runs("running") == [(a.pid, 1)]
    assert len(members(url)) == 1


@pytest.mark.stores("sqlite")
def test_heartbeat_no_faster_than_its_timeout_is_refused(cluster):
    with pytest.raises(ConfigError, match=r"heartbeat_interval \(3\).*engine_timeout \(3\)"):
        cluster.start(heartbeat_interval=3, engine_timeout=3)
