"""Jobs on real Celery workers."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys

import kombu
import pytest
import redis

from mistral_sched import JobFailed, Retry, SchedulerJob
from tests.executors import celery_app, jobs
from tests.support.engines import NEVER, NO_RESCUE, PATIENCE
from tests.support.redis import Redis
from tests.support.servers import started
from tests.support.waiting import wait_until
from tests.workflows.jobs import see_through_each_wait

pytestmark = [pytest.mark.slow, pytest.mark.stores("postgresql")]


class Site(contextlib.ExitStack):
    def __init__(self, cluster, broker_url):
        super().__init__()
        self._cluster = cluster
        self.broker_url = broker_url

    def engine(self):
        app, scheduler = celery_app.make(self._cluster.url, self.broker_url, self._cluster.options)
        self.callback(app.close)
        return app, self.enter_context(scheduler)

    def spawn(self, *arguments):
        cluster = self._cluster
        setting = json.dumps([cluster.url, self.broker_url, cluster.options])
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments],
            env={**os.environ, "TEST_CELERY_APP": setting},
            start_new_session=True,
        )
        self.callback(process.wait)
        self.callback(_kill_group, process.pid)
        return process

    def worker(self, *arguments):
        quiet = ("--without-mingle", "--without-gossip", "--without-heartbeat")
        return self.spawn("celery", "-q", "-A", celery_app.__name__, "worker", *quiet, *arguments)


def _kill_group(pid):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


@pytest.fixture
def site(cluster, broker):
    with Site(cluster, broker.server.url) as site:
        yield site


@pytest.mark.stores("mysql")
@pytest.mark.parametrize("pool", ["prefork", "threads"])
@pytest.mark.smoke
def test_ordinary_workers_run_jobs_beside_their_own_tasks(cluster, broker, site, journal, pool):
    cluster.options |= {**NO_RESCUE, "resend_after": NEVER, "queues": "default,mail"}
    options = [f"--pool={pool}", "--concurrency=2", f"--queues={broker.queue},mail"]
    if pool == "threads" and kombu.VERSION < (5, 7):  # where a thread's ack waits for a timer
        options.append("--prefetch-multiplier=100")
    worker = site.worker(*options)
    app, engine = site.engine()
    app.send_task(f"{broker.prefix}.run", [{"no": "job"}], serializer="json")
    app.tasks["theirs"].delay(str(journal.directory))
    engine.schedule_many(cluster.job(f"j{n}") for n in range(40))
    engine.schedule(dataclasses.replace(cluster.job("mail"), queue="mail"))
    engine.schedule(dataclasses.replace(cluster.job("retry", jobs.fail_once), retry=Retry(2, 0.05)))
    failing = engine.schedule(SchedulerJob(func_name="tests.support.plain_jobs.fail"))
    assert engine.cancel(engine.schedule(cluster.job("cancelled", run_after=1)).id)
    delayed = engine.schedule(cluster.job("delayed", run_after=1))
    cluster.drain()

    once = dict.fromkeys((*(f"j{n}" for n in range(40)), "mail", "delayed"), 1)
    assert journal.counts("start") == {**once, "retry": 2}
    assert journal.wait_for("start", "delayed").time >= delayed.run_at.timestamp() - 1e-6
    assert os.getpid() not in {event.pid for event in journal.events("start")}
    journal.wait_for("end", "theirs")
    with pytest.raises(JobFailed, match="It broke"):
        engine.wait(failing.id, 0)

    running = cluster.hold(engine, "running")
    worker.terminate()
    journal.open_gate("running")
    assert worker.wait(PATIENCE) == 0
    assert engine.get(running.id) is None
    assert [node.role for node in engine.store.nodes()] == ["engine"]


@pytest.mark.stores("postgresql", "sqlite")
def test_a_child_that_is_killed_or_terminated_loses_no_job(cluster, site, journal):
    site.worker("--concurrency=1", "--max-tasks-per-child=1")
    _, engine = site.engine()
    cluster.hold(engine, "job")

    for count, number in enumerate((signal.SIGKILL, signal.SIGTERM), 1):
        os.kill(journal.wait_for("start", count=count).pid, number)
    journal.wait_for("start", count=3)
    journal.open_gate("job")
    cluster.drain()

    assert [attempt for _, attempt in journal.runs("job", "end")] == [3]
    assert engine.list_jobs() == []


def test_an_import_that_fails_stops_a_worker(cluster, site, capfd):
    cluster.options |= {"imports": "no_such_module"}
    assert site.worker("--concurrency=1").wait(PATIENCE) != 0
    assert "importing no_such_module raised" in capfd.readouterr().err


def test_the_engine_command_sends_to_an_app_on_redis(cluster, journal, tmp_path):
    cluster.options["broker_prefix"] = "on-redis"
    (tmp_path / "sched.conf").write_text(
        f"[database]\nconnection = {cluster.url}\n[scheduler]\nexecutor = celery\n"
        f"celery_app = {celery_app.__name__}.app\nbroker_prefix = on-redis\nresend_after = 0.5\n"
    )
    with started(Redis()) as server, Site(cluster, server.url) as site:
        cluster.client.schedule_many(cluster.job(f"j{n}") for n in range(5))
        site.spawn("mistral_sched", "engine", f"--config-file={tmp_path}/sched.conf")
        with redis.from_url(server.url) as client:
            wait_until(lambda: client.llen("on-redis.default") == 5)
            client.delete("on-redis.default")
        site.worker("--pool=threads")
        cluster.drain()
    assert journal.counts("start") == {f"j{n}": 1 for n in range(5)}


def test_a_workflow_goes_through_each_wait(cluster, broker, site):
    site.worker("--pool=prefork", "--concurrency=2", f"--queues={broker.queue}")
    see_through_each_wait(site.engine()[1], cluster.client, PATIENCE)
