"""OpenStack Mistral's own schedulers, as Mistral configures them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from mistral import config, context
from mistral.db.v2 import api as db_api
from mistral.scheduler import base

from benchmarks.contenders.base import Arguments, Threaded


class Mistral(Threaded):
    def __init__(self, url: str, scheduler_type: str = "default", **options: Any) -> None:
        super().__init__(url, **options)
        conf = config.CONF
        conf([], default_config_files=[])
        conf.set_override("connection", url.replace("://", "+psycopg2://", 1), "database")
        conf.set_override("scheduler_type", scheduler_type)
        self._context = context.MistralContext(user_id="user", project_id="project")

    def install(self) -> None:
        db_api.setup_db()

    def start(self) -> None:
        self._scheduler = base.get_system_scheduler()
        self._scheduler.start()

    def schedule(self, jobs: Sequence[Arguments], delay: float) -> None:
        context.set_ctx(self._context)
        due, left = time.time() + delay, delay
        for job in jobs:  # it has no call for many
            self._scheduler.schedule(base.SchedulerJob(left, None, "benchmarks.job.work", job))
            left = max(due - time.time(), 0)
