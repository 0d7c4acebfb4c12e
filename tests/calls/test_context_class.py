"""A job that has a request context runs only where that can be restored."""

import contextlib
import os
import subprocess
import sys
import threading
from contextvars import ContextVar

import pytest

from mistral_sched import ConfigError, JobFailed, Listener, SchedulerJob, create_scheduler
from mistral_sched.stores.queries import Filter
from mistral_sched.testing import ManualScheduler
from tests.executors.test_celery import Site
from tests.support.engines import PATIENCE
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite")

tenant = ContextVar("tenant", default=None)


class Tenants:
    def __init__(self):
        self._cannot_be_pickled = threading.Lock()

    def save(self):
        return tenant.get()

    @contextlib.contextmanager
    def restore(self, saved):
        token = tenant.set(saved)
        try:
            yield
        finally:
            tenant.reset(token)


class Tagging(Listener):
    def headers(self):
        return {"trace": "t-1"}


TENANTS = f"{__name__}.Tenants"


def whose():
    return tenant.get()


async def whose_task():
    return tenant.get()


def schedule_as(scheduler, name, function=whose):
    with Tenants().restore(name):
        return scheduler.schedule(SchedulerJob(func_name=function, keep=600)).id


@pytest.mark.parametrize(
    ("executor", "function"), [("local", whose), ("asyncio", whose_task), ("process", whose)]
)
def test_a_job_waits_for_an_engine_that_can_restore_its_context(cluster, executor, function):
    client = cluster.scheduler(context_class=TENANTS, listeners=[Tagging()])
    adas = schedule_as(client, "ada", function)
    only_headers = [schedule_as(client, nobody, function) for nobody in (None, {})]

    with cluster.scheduler(executor=executor):
        assert [client.result(job_id, PATIENCE) for job_id in only_headers] == [None, None]
        with pytest.raises(JobFailed, match="set context_class"):
            client.wait(adas, PATIENCE)
    assert client.get(adas).attempt == 0
    with cluster.scheduler(executor=executor, context_class=TENANTS):
        wait_until(lambda: client.get(adas) is None)
    assert client.result(adas) == "ada"


@pytest.mark.parametrize("has_class", [True, False])
def test_a_pod_restores_the_context_or_keeps_the_job(cluster, has_class):
    client = cluster.scheduler(context=Tenants())
    job_id = schedule_as(client, "ada")
    command = ["pod", f"--job={job_id}", "--delivery=1", "--queue=default"]
    variables = {"OS_DATABASE__CONNECTION": cluster.url}
    if has_class:
        variables["OS_SCHEDULER__CONTEXT_CLASS"] = TENANTS
    subprocess.run(
        [sys.executable, "-m", "mistral_sched", *command], env=os.environ | variables, check=False
    )
    if has_class:
        assert client.result(job_id, 0) == "ada"
    else:
        assert "set context_class" in client.get(job_id).error


def refuse():
    raise ValueError


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["amqp", "celery"])
def test_a_worker_keeps_restores_and_erases_contexts(cluster, broker, kind):
    with Site(cluster, broker.server.url) as site:

        def start_worker():
            if kind == "amqp":
                return cluster.start(role="worker")
            return site.worker("--concurrency=1")

        client = create_scheduler(cluster.url, context_class=TENANTS)
        site.callback(client.stop)
        cluster.start() if kind == "amqp" else site.engine()
        without_class = start_worker()
        adas = schedule_as(client, "ada")
        with pytest.raises(JobFailed, match="set context_class"):
            client.wait(adas, PATIENCE)
        without_class.terminate()

        cluster.options["context_class"] = TENANTS
        start_worker()
        wait_until(lambda: client.get(adas) is None)
        assert client.result(adas) == "ada"

        bobs = schedule_as(client, "bob", refuse)
        with pytest.raises(JobFailed, match="ValueError"):
            client.wait(bobs, PATIENCE)
        [record] = client.store.find(Filter(), 100, whole=True).jobs
        assert "bob" not in record.context


def test_the_argument_wins_over_the_option():
    with ManualScheduler(context=Tenants(), context_class="no.such.Class") as scheduler:
        assert scheduler.result(schedule_as(scheduler, "ada")) == "ada"


@pytest.mark.parametrize("path", ["no.such.Class", "threading.Lock", "math.sqrt", "not a path"])
def test_a_class_that_makes_no_context_is_refused(url, path):
    with pytest.raises(ConfigError, match="context_class"):
        create_scheduler(url, context_class=path)
