"""Plain Celery, as durable as our jobs: persistent, confirmed, and acknowledged late."""

import os

from celery import Celery

from benchmarks.worker_job import work


def make_app(broker_url: str, queue: str) -> Celery:
    app = Celery(broker=broker_url, set_as_current=False)
    app.conf.update(
        task_default_queue=queue,
        task_acks_late=True,
        task_ignore_result=True,
        broker_transport_options={"confirm_publish": True},
        worker_prefetch_multiplier=64,
    )
    app.task(name="work", shared=False)(work)
    return app


if "BENCHMARK_QUEUE" in os.environ:
    app = make_app(os.environ["BENCHMARK_BROKER"], os.environ["BENCHMARK_QUEUE"])
