"""Jobs that one worker or pod cannot load."""

import dataclasses

import pytest

from mistral_sched import SchedulerJob, create_scheduler
from mistral_sched.executors.kubernetes.worker import PodWorker
from mistral_sched.records import State
from mistral_sched.stores.base import Unowned
from mistral_sched.stores.queries import Filter
from tests.executors.test_celery import Site
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgresql")


@pytest.mark.slow
def test_a_new_worker_runs_them_while_the_old_one_stays(cluster, broker, journal):
    engine = cluster.start()
    cluster.start(role="worker", allowed_modules="os")
    engine.schedule_many(cluster.job(f"j{n}") for n in range(5))
    wait_until(lambda: len(cluster.client.list_jobs("failed")) == 5)

    new = cluster.start(role="worker")

    assert {journal.wait_for("end", f"j{n}").pid for n in range(5)} == {new.pid}


@pytest.mark.slow
def test_a_new_celery_worker_runs_those_of_any_queue(cluster, broker, journal):
    cluster.options |= {"queues": "default,mail"}
    with Site(cluster, broker.server.url) as site:
        _, engine = site.engine()
        cluster.options["allowed_modules"] = "os"
        old = site.worker("--pool=threads", "--queues=mail")
        engine.schedule(dataclasses.replace(cluster.job("job"), queue="mail"))
        wait_until(lambda: engine.list_jobs("failed"))
        old.terminate()

        del cluster.options["allowed_modules"]
        new = site.worker("--pool=threads", "--queues=mail")

        assert journal.wait_for("end", "job").pid == new.pid


def test_a_pod_tries_them_on_behalf_of_its_engine(url):
    scheduler = create_scheduler(url)
    store, stored = scheduler.store, scheduler.schedule(SchedulerJob(func_name="tests.missing"))
    assert store.take("old", "default", Unowned(0, 1e18), 1)

    PodWorker(scheduler, None).run(stored.id, 1)

    untried = [Filter(states=(State.UNLOADABLE,), untried_by=(me,)) for me in ("old", "new")]
    assert [len(store.find(where, 9).jobs) for where in untried] == [0, 1]
    scheduler.stop()
