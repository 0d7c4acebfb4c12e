"""Resolves keywords, the host's oslo.config and the defaults into one checked, frozen value."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import re
import reprlib
import socket
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

from oslo_config import cfg, types

from mistral_sched.config import options
from mistral_sched.config.spelling import nearest
from mistral_sched.errors import ConfigError
from mistral_sched.job import DEFAULT_QUEUE

LOG = logging.getLogger(__name__)

_MAX_QUEUES = 50
_COMMENT = re.compile(r"\s[#;]\s")
_LOGIN = re.compile(r"://[^:/]*(:[^@]*)?@")
_OPTIONS = {opt.dest: (opt, group) for group, opts in options.OPTIONS.items() for opt in opts}


@dataclass(frozen=True)
class Settings(options.OptionValues):
    """The value of each option, checked against the others. See `load_settings`."""

    in_mistral: bool = False
    """Whether the jobs and the config file are OpenStack Mistral's."""
    broker_tls: tuple[tuple[str, str], ...] = ()
    """What `[oslo_messaging_rabbit]` says of TLS, as names and values."""
    processes: int | None = None
    """Stands in for the default of `in_memory_workers`, where that would leave cores idle."""
    upgrade_command: str = "`mistral-sched db upgrade` with the same --config-file or --connection"
    """For error messages."""

    @property
    def routes(self) -> dict[str, str]:
        """`queue_executors`, by queue."""
        return dict(route.split(":") for route in self.queue_executors)

    def executor_of(self, queue: str) -> str:
        return self.routes.get(queue, self.executor)

    def serving(self, queues: object) -> Settings:
        """These settings with other `queues`. The routes of those left out are dropped."""
        served = _convert(_OPTIONS["queues"][0], queues)
        names = {queue.partition(":")[0] for queue in served}
        routes = tuple(route for route in self.queue_executors if route.split(":")[0] in names)
        return replace(self, queues=served, queue_executors=routes)

    def for_application(self, packages: Iterable[str]) -> Settings:
        """These settings, in which an unset `allowed_modules` allows `packages` too."""
        return replace(self, allowed_modules=self.allowed_modules or (options.OWN_CODE, *packages))

    @property
    def workers_by_queue(self) -> dict[str, int]:
        parts = (queue.partition(":") for queue in self.queues)
        return {name: int(workers or self._usual_size(name)) for name, _, workers in parts}

    def _usual_size(self, queue: str) -> int:
        executor = self.executor_of(queue)
        if executor == "process" and self.processes:
            return self.processes
        return self.in_memory_tasks if executor == "asyncio" else self.in_memory_workers

    @property
    def look_ahead(self) -> float:
        """How far ahead a heartbeat searches. A job that is due sooner needs a hint."""
        return 2 * self.heartbeat_interval

    @property
    def suspect_after_crashes(self) -> int:
        return min(2, self.max_deliveries)

    def __post_init__(self) -> None:
        if not 0 < len(self.queues) == len(self.workers_by_queue) <= _MAX_QUEUES:
            raise ConfigError(f"queues must name from 1 to {_MAX_QUEUES} queues, each once")
        if self.scheduler_type == "legacy" and list(self.workers_by_queue) != [DEFAULT_QUEUE]:
            raise ConfigError(
                "the legacy scheduler has no queues; unset queues, or use scheduler_type = default"
            )
        on_threads = {self.executor, *self.routes.values()} == {"local"} and self.role == "engine"
        if self.scheduler_type == "legacy" and not on_threads:
            raise ConfigError(
                "the legacy scheduler has no workers; unset executor, queue_executors and role, "
                "or use scheduler_type = default"
            )
        if self.scheduler_type == "legacy" and self.finished_job_retention:
            raise ConfigError(
                "the legacy scheduler keeps no history; unset finished_job_retention, or use "
                "scheduler_type = default"
            )
        if len(self.routes) < len(self.queue_executors):
            raise ConfigError("queue_executors names a queue twice; give each one executor")
        if unserved := sorted(self.routes.keys() - self.workers_by_queue):
            raise ConfigError(
                f"queue_executors names {', '.join(unserved)}, which queues leaves out; add to "
                "queues, or unset it"
            )
        if self.heartbeat_interval >= self.engine_timeout:
            raise ConfigError(
                f"heartbeat_interval ({self.heartbeat_interval:g}) must be below engine_timeout "
                f"({self.engine_timeout:g}), or live engines would be taken for dead; "
                "lower the first or raise the second"
            )


def load_settings(conf: cfg.ConfigOpts | None = None, **overrides: object) -> Settings:
    """Take each option from `overrides`, else from `conf`, else from its default.

    An override of None asks for the default. Nothing is registered on `conf`, so the host is
    free to define the same names in its own way, before or after this call.
    """
    _refuse_unknown(overrides, known=list(_OPTIONS))
    host = None if conf is None else _HostConf(conf)

    chosen: dict[str, Any] = {}
    for name, (opt, _) in _OPTIONS.items():
        try:
            value = host.read(name) if host and name not in overrides else overrides.get(name)
        except ConfigError as error:
            # Mistral never reads this option, so its file may hold anything there.
            if (name, chosen.get("scheduler_type")) != ("backend_url", options.MISTRAL_PLUG_IN):
                raise
            LOG.warning("Going on without backend_url: %s", error)
            continue
        if value is not None and value != "":
            chosen[name] = _convert(opt, value)

    url, parameters = chosen.get("connection"), chosen.get("connection_parameters")
    if url and parameters and (not host or "connection_parameters" in overrides or host.suits(url)):
        chosen["connection"] = _with_parameters(url, parameters)

    if host and "transport_url" in chosen:
        chosen["broker_tls"] = host.rabbit_tls()

    defaults: dict[str, Any] = {
        name: None if opt.default is None else _convert(opt, opt.default)
        for name, (opt, _) in _OPTIONS.items()
    }
    defaults["node_name"] = _default_node_name()
    routed = (route.split(":")[0] for route in chosen.get("queue_executors", ()))
    defaults["queues"] = tuple(dict.fromkeys([DEFAULT_QUEUE, *routed]))
    if "in_memory_workers" not in chosen:
        defaults["processes"] = max(defaults["in_memory_workers"], usable_cores())
    if chosen.get("scheduler_type") == "legacy":
        defaults |= options.LEGACY_DEFAULTS
    elif chosen.get("scheduler_type") == options.MISTRAL_PLUG_IN:
        chosen |= {"scheduler_type": "default", "in_mistral": True}
        defaults["legacy_table"] = options.MISTRAL_LEGACY_TABLE
        return Settings(**defaults | chosen).for_application(options.MISTRAL_PACKAGES)
    return Settings(**defaults | chosen)


def is_set(conf: cfg.ConfigOpts, name: str) -> bool:
    """Whether a file, the environment or the host gives the option a value."""
    return _HostConf(conf).read(name) not in (None, "")


def _with_parameters(url: str, parameters: str) -> str:
    has_query = "?" in _LOGIN.sub("", url, count=1)  # a password may hold a question mark
    return f"{url}{'&' if has_query else '?'}{urlencode(parse_qsl(parameters))}"


def _default_node_name() -> str:
    name = os.environ.get("POD_NAME") or socket.gethostname()
    if index := os.environ.get("CF_INSTANCE_INDEX"):
        name = f"{name}/{index}"
    return "".join(filter(str.isprintable, name))[-255:]


def usable_cores(root: Path = Path("/")) -> int:
    """In a container, this process may have few of the machine's cores."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    """The CPU quota of this process's cgroup and of each one above it, rounded up."""
    try:
        groups = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for controllers, path in (line.split(":", 2)[1:] for line in groups):
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        # A container may have its own group at the top of the mount, whatever the path says.
        group = Path(path.lstrip("/"))
        for directory in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # with no quota, cpu.max says "max"
                text = " ".join((mount / directory / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)


class _HostConf:
    """Reads what somebody set in a host's configuration, and changes nothing in it."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._host = conf
        self._private = cfg.ConfigOpts()
        self._private([], default_config_files=[], default_config_dirs=[], use_env=conf._use_env)
        # oslo.config has no public way to share what it parsed. Parsing the files again would
        # lose their order, and fail once the host has changed directory or dropped privileges.
        if conf._namespace is not None:
            self._private._namespace = conf._namespace
            self._private._sources = conf._sources
        # As plain text, so that every value is checked in one place.
        for group, opts in options.OPTIONS.items():
            self._private.register_opts([cfg.StrOpt(opt.name) for opt in opts], group)
        self._private.register_opts(options.RABBIT_TLS_OPTS, options.RABBIT_GROUP)

    def read(self, name: str) -> object:
        """Return the option's value, or None if nobody set it."""
        value = self._value(*_OPTIONS[name])
        if isinstance(value, str) and _COMMENT.search(value):
            raise ConfigError(
                f"the value of {name} seems to end in a comment, which oslo.config would take for "
                "part of it; put the comment on a line of its own"
            )
        return value

    def rabbit_tls(self) -> tuple[tuple[str, str], ...]:
        values = {o.dest: self._value(o, options.RABBIT_GROUP) for o in options.RABBIT_TLS_OPTS}
        return tuple((name, str(value)) for name, value in values.items() if value)

    def suits(self, url: str) -> bool:
        """Whether the host's connection_parameters are for the kind of database at `url`."""
        with contextlib.suppress(ConfigError):
            if own := self.read("connection"):
                return _database_kind(str(own)) == _database_kind(url)
        return True

    def _value(self, opt: cfg.Opt, group: str | None) -> object:
        try:
            if options.is_registered(self._host, opt.dest, group):
                try:
                    return _value_if_set(self._host, opt.dest, group)
                except ValueError:
                    pass  # The host's type may be narrower than ours: whole seconds, say.
            return _value_if_set(self._private, opt.dest, group)
        except (cfg.Error, RecursionError):
            # The original error quotes what follows the $, which may be part of a password.
            raise ConfigError(
                f"[{group or 'DEFAULT'}] {opt.dest} contains a $ that oslo.config takes for a "
                "reference to another option and cannot resolve; write a literal $ as $$"
            ) from None


def _database_kind(url: str) -> str:
    scheme = re.split("[+:]", url, maxsplit=1)[0]
    return {"postgres": "postgresql", "mariadb": "mysql"}.get(scheme, scheme)


def _value_if_set(conf: cfg.ConfigOpts, name: str, group: str | None) -> object:
    source = conf.get_location(name, group)
    if source is None or source.location is cfg.Locations.opt_default:
        return None
    return conf[group][name] if group else conf[name]


def _refuse_unknown(names: Iterable[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            meant = nearest(name, known)
            hint = f"did you mean {meant}?" if meant else f"use one of {', '.join(known)}"
            raise ConfigError(f"unknown option {name!r}; {hint}")


def _convert(opt: cfg.Opt, value: object) -> Any:
    try:
        return _parse(opt.type, value)
    except ValueError as error:
        shown = "" if opt.secret else f" {reprlib.repr(value)}"
        raise ConfigError(f"invalid value{shown} for option {opt.dest}: {error}") from None


def _parse(kind: Any, value: object) -> object:
    """Apply an oslo.config type, without its readiness to turn True into 1 or 2.5 into 2."""
    if isinstance(kind, types.List):
        if isinstance(value, dict):  # the natural way to write what each queue has
            value = [f"{name}:{item}" for name, item in value.items()]
        if not isinstance(value, str | list | tuple | set | frozenset):
            raise ValueError("should be a list of strings")
        return tuple(kind(value if isinstance(value, str) else list(value)))
    if isinstance(kind, types.Number):
        try:
            number = kind.num_type(str(value))
        except ValueError:
            wanted = "a whole number" if kind.num_type is int else "a number"
            raise ValueError(f"should be {wanted}") from None
        return kind(number)
    if isinstance(kind, types.Boolean):
        try:
            return kind(str(value))
        except ValueError:
            raise ValueError("should be true or false") from None
    if not isinstance(value, str):
        raise ValueError(f"should be a string, not {type(value).__name__}")
    return kind(value)
