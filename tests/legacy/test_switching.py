"""`scheduler_type` is flipped while jobs wait, and legacy jobs are left hanging."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mistral_sched import cli
from tests.support.engines import LEASE, NEVER
from tests.support.jobs import EVERY_GATE
from tests.support.waiting import wait_until

TYPES = ("default", "legacy")
either_direction = pytest.mark.parametrize(("old", "new"), [TYPES, TYPES[::-1]])


@pytest.fixture(autouse=True)
def _no_timeouts(cluster):
    cluster.options |= {"captured_job_timeout": NEVER, "engine_timeout": NEVER}


@contextlib.contextmanager
def answers_checked(cluster, names):
    """Keep asking both kinds of client about these jobs, and compare with the journal."""
    clients = [cluster.scheduler(scheduler_type=kind) for kind in TYPES]
    journal, done = cluster.journal, threading.Event()

    def check():
        for name, client in itertools.cycle(itertools.product(names, clients)):
            had_started = journal.events("start", name)
            waiting = client.has_scheduled_jobs(key=name, processing=False)
            present = client.has_scheduled_jobs(key=name)
            assert not (waiting and had_started), f"{name} had started, and was said to wait"
            assert present or journal.events("end", name), f"{name} was in neither table"
            if done.wait(0.005):
                return

    with ThreadPoolExecutor(1) as pool:
        checking = pool.submit(check)
        try:
            yield
        finally:
            done.set()
        checking.result()


def schedule_some(cluster, engine):
    jobs = [cluster.job(f"job-{engine.pid}-{n}", run_after=n / 5) for n in range(6)]
    return [job.key for job in engine.schedule_many(jobs)]


def start_with_waiting_jobs(cluster, scheduler_type):
    """Start two engines whose workers are taken. Return them, and the names of their jobs."""
    engines = []
    for _ in range(2):
        engines.append(cluster.start(scheduler_type=scheduler_type, in_memory_workers=1))
        cluster.hold(engines[-1], f"blocker-{engines[-1].pid}")
    return engines, [name for engine in engines for name in schedule_some(cluster, engine)]


def retire(cluster, engine):
    engine.stop()
    cluster.journal.open_gate(f"blocker-{engine.pid}")
    engine.terminate()
    assert engine.wait() == 0


def assert_each_started_once(cluster, names):
    cluster.drain()
    starts = cluster.journal.counts("start")
    assert starts == dict.fromkeys([*starts, *names], 1)
    assert cluster.client.list_jobs() == []


@either_direction
def test_switching_all_engines_at_once_runs_each_waiting_job_once(cluster, old, new):
    engines, names = start_with_waiting_jobs(cluster, old)

    with answers_checked(cluster, names):
        for engine in engines:
            retire(cluster, engine)
        client = cluster.scheduler(scheduler_type=new)
        assert all(client.has_scheduled_jobs(key=name, processing=False) for name in names)
        for _ in engines:
            cluster.start(scheduler_type=new)
        assert_each_started_once(cluster, names)


@either_direction
@pytest.mark.slow
def test_switching_one_engine_at_a_time_runs_each_waiting_job_once(cluster, journal, old, new):
    engines, names = start_with_waiting_jobs(cluster, old)

    with answers_checked(cluster, names):
        for engine in engines:
            retire(cluster, engine)
            added = schedule_some(cluster, cluster.start(scheduler_type=new))
            journal.open_gate(EVERY_GATE)  # so that old and new work side by side
            journal.wait_for("end", added[0])
            names = names + added
        assert_each_started_once(cluster, names)


@pytest.mark.stores("postgresql", "mysql")
def test_engines_of_both_types_compete_and_each_job_runs_once(cluster):
    engines = [cluster.start(scheduler_type=kind, fixed_delay=0.05) for kind in TYPES]
    clients = [cluster.scheduler(scheduler_type=kind) for kind in TYPES]
    names = []
    for index, source in enumerate(engines + clients):
        jobs = [cluster.job(f"job-{index}-{n}", run_after=n / 25) for n in range(25)]
        names += [job.key for job in source.schedule_many(jobs)]

    with answers_checked(cluster, names):
        assert_each_started_once(cluster, names)


def test_hung_legacy_job_is_reported_and_released_and_a_slow_one_is_not(
    cluster, journal, capsys, store_name
):
    def command(name):
        arguments = ["--older-than", str(LEASE), "--connection", cluster.url]
        assert cli.main(["legacy", name, *arguments]) == 0
        return capsys.readouterr().out

    cluster.options |= {"scheduler_type": "legacy", "captured_job_timeout": LEASE}
    slow = cluster.hold(cluster.start(in_memory_workers=1), "slow")
    victim = cluster.start()
    hung = cluster.hold(victim, "hung")
    victim.kill()

    time.sleep(LEASE)
    wait_until(lambda: hung.id in command("list"))
    successor = cluster.start(scheduler_type="legacy" if store_name == "mysql" else "default")
    successor.wait_for_log(hung.id)
    assert "legacy release" in successor.log()
    assert slow.id not in successor.log() + command("list")
    assert cluster.client.has_scheduled_jobs(key="hung", processing=True)

    assert command("release") == "Released 1 job.\n"
    assert journal.wait_for("start", "hung", count=2).pid == successor.pid
    journal.open_gate("hung")
    journal.open_gate("slow")
    cluster.drain()
    assert journal.counts("start") == {"slow": 1, "hung": 2}
