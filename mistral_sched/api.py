"""Puts a scheduler together from its options."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import EllipsisType
from typing import TYPE_CHECKING, Any

from mistral_sched.calls.application import calling_package
from mistral_sched.calls.loading import Loader, Unloadable
from mistral_sched.config.options import ANY_MODULE
from mistral_sched.config.settings import Settings, load_settings
from mistral_sched.config.spelling import warn_of_misspelt
from mistral_sched.errors import ConfigError
from mistral_sched.job import JobContext
from mistral_sched.legacy.scheduler import LegacyScheduler
from mistral_sched.listeners import Listener
from mistral_sched.scheduler import Scheduler
from mistral_sched.stores import open_store

if TYPE_CHECKING:
    from oslo_config import cfg
    from sqlalchemy import Connection, Engine
    from sqlalchemy.orm import Session
    from typing_extensions import Unpack

    from mistral_sched.config.keywords import Keywords

DEFAULT_CONNECTION = "sqlite:///mistral_sched.db"
SCHEDULERS = {"default": Scheduler, "legacy": LegacyScheduler}


def create_scheduler(
    connection: str | Engine | EllipsisType | None = ...,
    *,
    conf: cfg.ConfigOpts | None = None,
    session_provider: Callable[[], Session | Connection | None] | None = None,
    context: JobContext | None = None,
    listeners: Iterable[Listener] = (),
    **options: Unpack[Keywords],
) -> Scheduler:
    """Make a scheduler. Until it is started it is a client, which runs nothing.

    Args:
        connection: A URL, or the host's SQLAlchemy Engine, whose pool is left alone. If left
            out, `[database] connection` from `conf`; with no `conf` either, a SQLite file in the
            working directory. None never means that file: it may be a variable that is unset.
        conf: An oslo.config ConfigOpts to read options from. It is not changed.
        session_provider: Returns the host's ambient session, or None. Jobs join its transaction.
        context: Carries the caller's request context to the job.
        listeners: Told of what the scheduler does, besides any in `listener_classes`.
        options: Options by name. They override `conf`.

    Raises:
        ConfigError: An option is unknown, invalid, or contradicts another.
    """
    if hasattr(connection, "sync_engine"):
        raise ConfigError("for an AsyncEngine, use mistral_sched.aio.create_async_scheduler")
    if connection is ...:
        connection = DEFAULT_CONNECTION if conf is None else None
    elif connection == "" or (connection is None and conf is None):
        raise ConfigError(
            f"no database is named: connection is {connection!r}, perhaps from a variable that is "
            "unset. Pass a URL, or leave the argument out for the default"
        )
    url: object = connection
    if hasattr(url, "render_as_string"):  # a URL. SQLAlchemy is imported only by its store
        url = url.render_as_string(hide_password=False)
    given: dict[str, Any] = {**options}
    if url is not None:  # an Engine has its connection_parameters already
        given["connection"] = url if isinstance(url, str) else None
    if conf is not None:
        warn_of_misspelt(conf)
    settings = load_settings(conf, **given).for_application(calling_package())
    connection = settings.connection or connection
    if not connection:
        raise ConfigError("no database is named; set [database] connection, or pass a URL")
    if session_provider is not None and not callable(session_provider):
        raise ConfigError("session_provider must be a function that returns a session or None")
    if context is not None and not (hasattr(context, "save") and hasattr(context, "restore")):
        raise ConfigError("context must have the methods save() and restore(saved)")
    return scheduler_from_settings(connection, settings, session_provider, context, listeners)


def scheduler_from_settings(
    connection: str | Engine,
    settings: Settings,
    session_provider: Callable[[], Session | Connection | None] | None = None,
    context: JobContext | None = None,
    listeners: Iterable[Listener] = (),
) -> Scheduler:
    listeners = load_listeners(listeners, settings.listener_classes)
    store = open_store(connection, settings)
    return SCHEDULERS[settings.scheduler_type](
        store, settings, session_provider, context, listeners
    )


def load_listeners(given: Iterable[Listener], paths: Iterable[str]) -> list[Listener]:
    try:
        listeners = [*given, *(Loader([ANY_MODULE]).load(path)() for path in paths)]
    except (Unloadable, TypeError) as error:
        raise ConfigError(f"cannot set up the listeners: {error}") from error
    if not all(isinstance(listener, Listener) for listener in listeners):
        raise ConfigError("each listener must be an instance of mistral_sched.Listener")
    return listeners
