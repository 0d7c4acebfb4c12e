"""Lets a test write the body of a job in place."""

import inspect
from datetime import datetime, timezone

from mistral_sched import Listener, SchedulerJob, current_job
from mistral_sched.stores.etcd.ops import Span
from tests.support.servers import connect

START = datetime(2100, 1, 1, tzinfo=timezone.utc)
HOUR = 3600
BODIES = []


def job_of(body, **options):
    """`body` is called with the current job."""
    BODIES.append(body)
    function = _run_async if inspect.iscoroutinefunction(body) else _run
    arguments = {"number": len(BODIES) - 1}
    return SchedulerJob(func_name=function, func_args=arguments).options(**{"keep": HOUR} | options)


def _run(number):
    return BODIES[number](current_job())


async def _run_async(number):
    return await BODIES[number](current_job())


def start(manual, body, **options):
    """Return the job's id, once all that is due has run."""
    job = manual.schedule(job_of(body, **options))
    manual.run_due()
    return job.id


def pass_time(manual, seconds):
    manual.advance(seconds)
    return manual.run_due()


def error_of(manual, job_id):
    job = manual.get(job_id)
    assert job.state == "failed"
    return job.error


def fail(*_):
    raise RuntimeError("out of luck")


def jobs_with_steps(scheduler):
    store = scheduler.store
    if store.joins_transactions:
        with connect(store.url) as sql:
            return set(sql.exec_driver_sql("SELECT job_id FROM scheduler_steps").scalars())
    [keys] = store._table.read(lambda view: view.scan([Span.under(f"{view.keys.root}step/")]))
    return {key.split("/")[-3] for key in keys}


class Failures(Listener):
    def __init__(self):
        self.heard = []

    def failed(self, job, exception):
        self.heard.append((job.id, type(exception)))
