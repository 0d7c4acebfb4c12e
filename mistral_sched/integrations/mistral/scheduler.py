"""The class that Mistral loads for `scheduler_type = mistral_sched`.

Mistral holds one lock, process-wide, around all of its transactions. Nothing here calls its
database API, which takes that lock, so a long transaction cannot hold up a capture or a renewal.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from mistral.db.sqlalchemy import base as db
from mistral.scheduler import base
from oslo_config import cfg
from oslo_db.exception import DBConnectionError

from mistral_sched.api import create_scheduler
from mistral_sched.config.options import MISTRAL_PLUG_IN
from mistral_sched.config.settings import load_settings
from mistral_sched.errors import StoreUnavailable
from mistral_sched.forking import ForkAware
from mistral_sched.integrations.mistral.context import AuthContext, as_mistral_stores
from mistral_sched.job import SchedulerJob
from mistral_sched.legacy.mistral import JobImporter

_BRIEF_DRAIN = 5.0


class MistralScheduler(base.Scheduler, ForkAware):
    def __init__(self, _group: object) -> None:
        """Mistral passes `[scheduler]`, in which its defaults look like the operator's choices."""
        self._settings = load_settings(cfg.CONF, scheduler_type=MISTRAL_PLUG_IN)
        self.scheduler = create_scheduler(
            db.get_engine(),
            conf=cfg.CONF,
            session_provider=db._get_thread_local_session,
            context=AuthContext(),
            scheduler_type=MISTRAL_PLUG_IN,
        )
        self._after_fork_in_child()
        self._watch_forks()

    def _after_fork_in_child(self) -> None:
        self._importer: JobImporter | None = None

    def schedule(self, job: base.SchedulerJob) -> None:
        serializers = job.func_arg_serializers or {}
        arguments = as_mistral_stores(
            {name: value for name, value in job.func_args.items() if name not in serializers}
        )
        ours = SchedulerJob(
            job.run_after,
            job.target_factory_func_name,
            job.func_name,
            {**job.func_args, **arguments},
            job.func_arg_serializers,
            job.key,
        )
        with _retried_by_mistral():
            self.scheduler.schedule(ours)

    def has_scheduled_jobs(self, **filters: Any) -> bool:
        with _retried_by_mistral():
            return self.scheduler.has_scheduled_jobs(**filters)

    def start(self) -> None:
        self.scheduler.start()
        if self._importer is None:
            importer = JobImporter(db.get_engine(), self._settings)
            importer.start()
            self._importer = importer

    def stop(self, graceful: bool = False) -> None:
        """On SIGTERM Mistral asks for no grace, and exits. Its jobs are brief, so let them end."""
        importer, self._importer = self._importer, None
        if importer is not None:
            importer.stop()
        self.scheduler.stop(graceful=True, timeout=None if graceful else _BRIEF_DRAIN)
        if importer is not None and graceful:
            importer.join()


@contextlib.contextmanager
def _retried_by_mistral() -> Iterator[None]:
    """Mistral repeats an operation after oslo.db's errors. After any other, a join may hang."""
    try:
        yield
    except StoreUnavailable as error:
        raise DBConnectionError(error) from error
