"""Runs jobs on a Celery app's own workers."""

from __future__ import annotations

import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Iterable
from types import EllipsisType
from typing import TYPE_CHECKING, Any, cast

from celery import Celery, signals

from mistral_sched.api import create_scheduler
from mistral_sched.calls.loading import import_modules
from mistral_sched.config.settings import load_settings
from mistral_sched.engine.engine import Engine
from mistral_sched.engine.intake import Intake
from mistral_sched.errors import ConfigError, StoreUnavailable
from mistral_sched.executors.celery import CeleryDriver
from mistral_sched.executors.remote import is_job_id
from mistral_sched.forking import ForkAware
from mistral_sched.job import DEFAULT_QUEUE, JobContext
from mistral_sched.listeners import Listener
from mistral_sched.scheduler import Scheduler

if TYPE_CHECKING:
    import sqlalchemy
    from oslo_config import cfg
    from typing_extensions import Unpack

    from mistral_sched.config.keywords import Keywords

LOG = logging.getLogger(__name__)

_RETRY = 0.5


def register(
    app: Celery,
    connection: str | sqlalchemy.Engine | EllipsisType | None = ...,
    *,
    conf: cfg.ConfigOpts | None = None,
    session_provider: Callable[[], Any] | None = None,
    context: JobContext | None = None,
    listeners: Iterable[Listener] = (),
    **options: Unpack[Keywords],
) -> Scheduler:
    """Add our task to a configured app, and return a scheduler that sends its jobs there.

    The arguments are those of `create_scheduler`. The scheduler is a client: start it wherever
    you want an engine. Celery's workers need not. If `queue_executors` sends some queues to
    Celery, the others keep their `executor`.
    """
    if not isinstance(app, Celery):
        raise ConfigError(f"register takes a Celery app first, not {type(app).__name__}")
    chosen: dict[str, Any] = {**options, "celery_app": None}
    if "celery" not in load_settings(conf, **options).routes.values():
        chosen["executor"] = "celery"
    scheduler = create_scheduler(
        connection,
        conf=conf,
        session_provider=session_provider,
        context=context,
        listeners=listeners,
        **chosen,
    )
    driver = cast(CeleryDriver, scheduler.drivers.by_name["celery"])
    driver.use(app)
    worker = _CeleryWorker(scheduler)

    # Acknowledged early: the store protects the job, and so no broker timeout applies to it.
    @app.task(name=driver.task_name, acks_late=False, ignore_result=True, shared=False, lazy=False)
    def run(*args: object, **_: object) -> None:
        if len(args) == 1 and is_job_id(args[0]):
            worker.run(str(args[0]))
        else:
            LOG.warning("Dropped a call of %s: it names no job", driver.task_name)

    for signal, receiver in (
        (signals.import_modules, worker.on_import),
        (signals.worker_process_init, worker.on_own_process),
        (signals.worker_process_shutdown, worker.on_shutdown),
        (signals.worker_shutdown, worker.on_shutdown),
    ):
        signal.connect(receiver, weak=False, dispatch_uid=id(worker))
    return scheduler


class _CeleryWorker(ForkAware):
    """Our worker in one of Celery's processes. It joins the cluster when its first job comes."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._one_job_at_a_time = False
        self._after_fork_in_child()
        self._watch_forks()

    def _after_fork_in_child(self) -> None:
        self._lock = threading.Lock()
        self._worker: Engine | None = None

    def on_import(self, **_: object) -> None:
        """What this raises stops `celery worker` as it starts."""
        import_modules(self._scheduler.settings.imports)

    def on_own_process(self, **_: object) -> None:
        self._one_job_at_a_time = True

    def on_shutdown(self, **_: object) -> None:
        with self._lock:
            worker, self._worker = self._worker, None
        if worker:
            worker.begin_stop()
            worker.wait_stopped(graceful=False, timeout=None)

    def run(self, job_id: str) -> None:
        give_up_at = time.monotonic() + self._scheduler.settings.store_timeout
        while True:
            try:
                intake = self._intake()
                runs = intake.claim([job_id])
                break
            except StoreUnavailable as error:
                if time.monotonic() >= give_up_at:
                    LOG.warning("Job %s is left for its engine to send again: %s", job_id, error)
                    return
                time.sleep(_RETRY)
        for run in runs:
            intake.run_here(run)

    def _intake(self) -> Intake:
        with self._lock:
            self._worker = self._worker or self._start()
            return self._worker.intakes[DEFAULT_QUEUE]

    def _start(self) -> Engine:
        scheduler, in_child = self._scheduler, self._one_job_at_a_time
        settings = dataclasses.replace(scheduler.settings.serving(DEFAULT_QUEUE), role="worker")
        invoker = scheduler.invoker
        if in_child:
            # Prefork children are many, and each would keep three connections just for waiting.
            settings = dataclasses.replace(settings, session_locks=False, backend_url=None)
            # This is how Celery ends a child in mid-task.
            invoker = invoker.with_fatal(SystemExit)
        worker = Engine(scheduler, settings=settings, invoker=invoker, listen=not in_child)
        worker.join()
        worker.start()
        return worker
