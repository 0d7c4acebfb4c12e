"""Workflows on real engines, which race, die, freeze and lose their store."""

import threading

import pytest

from mistral_sched import InvalidJob, JobFailed
from mistral_sched.records import Edit
from tests.support.engines import NEVER, NO_RESCUE, PATIENCE
from tests.support.waiting import wait_until
from tests.workflows import jobs
from tests.workflows.bodies import job_of, jobs_with_steps

pytestmark = pytest.mark.any_store

NO_SWEEPS = {**NO_RESCUE, "heartbeat_interval": NEVER / 2, "session_locks": False}


def test_a_job_whose_engine_dies_goes_on_from_the_step_it_was_in(cluster, journal):
    dying = cluster.start()
    dying.schedule(cluster.job("flow", jobs.three_steps))
    journal.wait_for("start", "b")
    dying.kill()
    journal.open_gate("b")
    cluster.start()
    cluster.drain()
    assert journal.counts("start") == {"a": 1, "b": 2, "c": 1}


@pytest.mark.slow
@pytest.mark.stores("postgresql", "mysql", "etcd")
def test_an_engine_that_wakes_from_a_freeze_takes_no_further_step(cluster, journal):
    frozen = cluster.start()
    frozen.schedule(cluster.job("flow", jobs.three_steps))
    journal.wait_for("start", "b")
    frozen.freeze()
    journal.open_gate("b")
    peer = cluster.start()
    cluster.drain()

    frozen.thaw()
    journal.wait_for("end", "b", count=2)
    frozen.stop(graceful=True)
    assert [pid for pid, _ in journal.runs("c")] == [peer.pid]
    assert jobs_with_steps(cluster.client) == set()


def test_children_that_end_together_on_two_engines_release_each_parent_once(cluster, journal):
    cluster.options |= NO_SWEEPS
    engines = [cluster.start(), cluster.start()]
    for number in range(40):
        engines[number % 2].schedule(cluster.job(f"p{number}", jobs.fan_in, width=15))
    cluster.drain()
    assert journal.counts("gathered") == {f"p{number}": 1 for number in range(40)}
    assert {tuple(event.results) for event in journal.events("gathered")} == {(*range(0, 30, 2),)}


def test_signals_that_race_their_waits_are_all_received(cluster):
    cluster.options |= NO_SWEEPS
    (engine := cluster.scheduler()).start()
    sent = []

    def body(job):
        def send():
            sent.append(cluster.client.signal("x", job.id, id=job.id))

        job.step("ask", threading.Thread(target=send).start)
        return job.receive("x")

    for job in engine.schedule_many([job_of(body)] * 60):
        assert engine.result(job.id, PATIENCE) == job.id
    wait_until(lambda: sent == [1] * 60)


def test_an_engine_fails_the_parent_of_a_child_that_a_client_cancels(cluster):
    cluster.options |= NO_SWEEPS
    (engine := cluster.scheduler()).start()
    parent = engine.schedule(job_of(lambda job: job.gather("all", [job_of(id, run_after=NEVER)])))
    child = wait_until(lambda: [job for job in engine.list_jobs() if job.parent])[0]

    assert cluster.client.cancel(child.id)

    with pytest.raises(JobFailed, match=f"its child {child.id} .* was cancelled"):
        cluster.client.result(parent.id, PATIENCE)


def test_a_heartbeat_finishes_the_cancel_of_a_client_that_died(cluster):
    (engine := cluster.scheduler()).start()
    parent = engine.schedule(job_of(lambda job: job.gather("all", [job_of(id, run_after=NEVER)])))
    wait_until(lambda: engine.get(parent.id).waits_for)

    assert engine.store.change([Edit(*engine.store.get([parent.id]), {"cancelled": True})])

    wait_until(lambda: not engine.list_jobs())


def test_sleeping_jobs_hold_no_worker(cluster):
    (engine := cluster.scheduler(in_memory_workers=1)).start()
    engine.schedule_many([job_of(lambda job: job.sleep("x", NEVER))] * 50)
    wait_until(lambda: [job.waits_for for job in engine.list_jobs()] == ["sleep"] * 50)
    assert engine.result(engine.schedule(job_of(lambda _: 1)).id, PATIENCE) == 1


@pytest.mark.stores("postgresql", "mysql")
@pytest.mark.parametrize("fault", ["lost reply", "outage"])
def test_a_step_is_recorded_once_through_a_fault(cluster, proxy, store_name, fault):
    (engine := cluster.scheduler(proxy.url, **NO_RESCUE, session_locks=False)).start()
    calls = []

    def work():
        calls.append("work")
        if fault == "outage":
            proxy.refuse()
            threading.Timer(0.3, proxy.resume).start()
        else:
            proxy.drop_next_reply(b"scheduler_steps" if store_name == "postgresql" else b"COMMIT")
        return 7

    job = engine.schedule(job_of(lambda job: (job.step("x", work), job.attempt)))
    assert (cluster.client.result(job.id, PATIENCE), calls) == ([7, 1], ["work"])


@pytest.mark.slow
@pytest.mark.stores("sqlite")
def test_a_step_that_its_own_job_locks_out_of_the_store_is_not_repeated(cluster, host):
    calls = []

    def body(job):
        with host.begin() as session:
            session.exec_driver_sql("INSERT INTO effects VALUES (1)")
            job.step("x", calls.append, 1)

    timeouts = {"store_timeout": 1, "captured_job_timeout": 1}
    (engine := cluster.scheduler(**NO_RESCUE | timeouts)).start()
    job = engine.schedule(job_of(body))
    assert (cluster.client.result(job.id, PATIENCE), calls) == (None, [1])


@pytest.mark.stores("postgresql", "mysql")
def test_a_job_that_a_signal_has_locked_holds_up_no_other_jobs_steps(cluster, host):
    (engine := cluster.scheduler(**NO_RESCUE)).start()
    began, locked = threading.Event(), threading.Event()

    def body(job):
        job.step("x", lambda: began.set() or locked.wait(PATIENCE))
        return job.receive("go")

    held = engine.schedule(job_of(body))
    assert began.wait(PATIENCE)
    with host.begin() as session:
        assert cluster.client.signal("go", "gone", id=held.id, session=session) == 1
        locked.set()
        other = engine.schedule(job_of(lambda job: [job.step(str(n), int) for n in range(50)]))
        assert engine.result(other.id, PATIENCE) == [0] * 50
    assert engine.result(held.id, PATIENCE) == "gone"


@pytest.mark.slow
@pytest.mark.stores("sqlite", "postgresql", "mysql")
def test_a_hundred_thousand_children(cluster, journal):
    cluster.options |= NO_RESCUE
    job = cluster.start().schedule(cluster.job("p", jobs.fan_in, width=100_000))
    cluster.client.wait(job.id, 5 * PATIENCE)
    assert journal.wait_for("gathered").results == list(range(0, 200_000, 2))
    assert jobs_with_steps(cluster.client) == set()


@pytest.mark.stores("sqlite")
def test_a_legacy_engine_leaves_a_half_done_job_for_the_default_scheduler(cluster):
    with cluster.scheduler() as engine:
        job = engine.schedule(job_of(lambda job: job.sleep("x", NEVER), keep=None))
        wait_until(lambda: engine.get(job.id).waits_for)
    assert engine.reschedule(job.id, 0)
    with cluster.scheduler(scheduler_type="legacy") as legacy:
        legacy.wait(legacy.schedule(job_of(id, keep=None)).id, PATIENCE)
    assert legacy.get(job.id).waits_for == "sleep"


@pytest.mark.stores("sqlite", "postgresql", "mysql")
def test_a_signal_to_a_job_in_the_legacy_table_is_refused_and_not_lost(cluster):
    job = cluster.scheduler(scheduler_type="legacy").schedule(job_of(id, keep=None))
    with pytest.raises(InvalidJob, match="is in the legacy scheduler's table"):
        cluster.client.signal("x", id=job.id)
