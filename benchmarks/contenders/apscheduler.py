"""APScheduler 3 with its SQLAlchemy job store, told never to drop a late job."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta, timezone

from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
from apscheduler.schedulers.background import BackgroundScheduler

from benchmarks.contenders.base import Arguments, Threaded
from benchmarks.job import work


class APScheduler(Threaded):
    def install(self) -> None:
        """It creates its table when it starts."""

    def start(self) -> None:
        store = SQLAlchemyJobStore(self.url.replace("://", "+psycopg2://", 1))
        self._scheduler = BackgroundScheduler(
            jobstores={"default": store}, job_defaults={"misfire_grace_time": None}, timezone="UTC"
        )
        self._scheduler.start()

    def schedule(self, jobs: Sequence[Arguments], delay: float) -> None:
        run_date = datetime.now(timezone.utc) + timedelta(seconds=delay)
        for job in jobs:
            self._scheduler.add_job(work, "date", run_date=run_date, kwargs=job)
