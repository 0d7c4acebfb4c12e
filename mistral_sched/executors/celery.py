"""`executor = celery`: the engine's side. `integrations.celery` has the workers'."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Sequence
from typing import Any

import celery

from mistral_sched.config.settings import Settings
from mistral_sched.engine.intake import Intake
from mistral_sched.errors import ConfigError
from mistral_sched.executors.amqp.connection import Broker, KombuOutlet, speaks_amqp
from mistral_sched.executors.amqp.hints import send_hints_through
from mistral_sched.executors.remote import Outlet, RemoteDriver
from mistral_sched.job import DEFAULT_QUEUE
from mistral_sched.loop import Loop
from mistral_sched.stores.base import Store


class CeleryDriver(RemoteDriver):
    def __init__(self, store: Store, settings: Settings) -> None:
        super().__init__(store, settings)
        self.task_name = f"{settings.broker_prefix}.run"
        self._app: Any = None
        if settings.celery_app:
            self.use(_import_app(settings.celery_app))

    def use(self, app: Any) -> None:
        self._app = app
        if speaks_amqp(app.connection_for_write()):
            send_hints_through(self._broker(), self.store, self.settings.broker_prefix)

    def outlet(self, queue: str) -> Outlet:
        app = self._app
        if app is None:
            raise ConfigError(
                "executor = celery needs an app; set celery_app, or make the scheduler with "
                "mistral_sched.integrations.celery.register"
            )
        # The default queue is wherever the app routes our task.
        wanted = {} if queue == DEFAULT_QUEUE else {"queue": queue}
        try:
            declared = app.amqp.router.route(wanted, self.task_name)["queue"]
        except KeyError:
            raise ConfigError(f"the Celery app has no queue {queue}; see task_queues") from None

        def publish(channel: Any, ids: Sequence[str]) -> None:
            producer = app.amqp.Producer(channel, auto_declare=False)
            for job_id in ids:
                app.send_task(
                    self.task_name,
                    [job_id],
                    producer=producer,
                    queue=declared,
                    declare=[],
                    serializer="json",
                    ignore_result=True,
                    retry=False,
                    mandatory=True,
                )

        return KombuOutlet(self._broker(), declared, publish)

    def consumer(self, intake: Intake) -> Loop:
        raise ConfigError("with executor = celery, Celery runs the jobs; start `celery worker`")

    def _broker(self) -> Broker:
        app, timeout = self._app, self.settings.broker_timeout
        # Redis needs to be told its timeouts, and we wait for confirms ourselves.
        options = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        options["confirm_publish"] = False
        connect = functools.partial(app.connection_for_write, transport_options=options)
        urls = app.connection_for_write().alt or [None]
        return Broker([functools.partial(connect, url) for url in urls], timeout)


def _import_app(path: str) -> Any:
    try:
        app = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"cannot load celery_app {path}: {error}") from error
    if not isinstance(app, celery.Celery):
        raise ConfigError(f"celery_app should name a Celery app, as in {path}.app")
    return app
