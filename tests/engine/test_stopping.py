"""An engine that stops hands its jobs on at once, with no timeout to wait for."""

from operator import methodcaller

import pytest

from tests.support.engines import NO_RESCUE


@pytest.fixture
def busy(cluster):
    """An engine whose only worker is taken, so that the jobs it is given stay waiting."""
    cluster.options |= NO_RESCUE
    engine = cluster.start(in_memory_workers=1)
    cluster.hold(engine, "blocker")
    engine.schedule_many([cluster.job("due"), cluster.job("soon", run_after=0.5)])
    return engine


@pytest.mark.any_store
def test_peer_takes_waiting_jobs_while_the_stopping_engine_still_drains(cluster, journal, busy):
    peer = cluster.start()

    busy.terminate()
    journal.wait_for("end", count=2)
    journal.open_gate("blocker")

    assert busy.wait() == 0
    assert journal.runs("due") == journal.runs("soon") == [(peer.pid, 1)]
    assert journal.runs("blocker") == [(busy.pid, 1)]


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("same_process", [True, False])
def test_restart_takes_the_jobs_that_were_waiting(cluster, journal, busy, same_process):
    busy.stop()
    journal.open_gate("blocker")
    busy.stop(graceful=True)
    assert journal.counts("start") == {"blocker": 1}

    restarted = busy if same_process else cluster.start()
    restarted.call(methodcaller("start"))
    cluster.drain()

    assert journal.runs("due") == journal.runs("soon") == [(restarted.pid, 1)]


@pytest.mark.stores("postgresql")
def test_job_that_obeys_an_abrupt_stop_runs_again_on_a_peer(cluster, journal):
    cluster.options |= NO_RESCUE
    a, b = cluster.start(), cluster.start()
    cluster.hold(a, "interrupted", obedient=True)

    a.stop()
    journal.open_gate("interrupted", b.pid)
    cluster.drain()

    assert journal.runs("interrupted", "told to stop") == [(a.pid, 1)]
    assert journal.runs("interrupted") == [(a.pid, 1), (b.pid, 2)]
