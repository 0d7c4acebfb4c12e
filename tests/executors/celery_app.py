"""An app with a task of its own, and settings that our task must not inherit."""

import json
import os

from celery import Celery

from mistral_sched.integrations.celery import register
from tests.support.journal import Journal


def make(url, broker, options):
    app = Celery(broker=broker, set_as_current=False)
    app.conf.update(
        task_default_queue=f"{options['broker_prefix']}.default",
        task_acks_late=True,
        task_serializer="pickle",
        worker_enable_remote_control=False,
    )

    @app.task(name="theirs", serializer="json", shared=False)
    def theirs(directory):
        Journal(directory).record("end", "theirs")

    return app, register(app, url, **options)


if "TEST_CELERY_APP" in os.environ:
    app, _ = make(*json.loads(os.environ["TEST_CELERY_APP"]))
