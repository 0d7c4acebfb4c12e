"""The options, each declared once: name, type, help, bounds and default.

Values from files and values given as keywords are both checked by the option's type.
"""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Callable
from typing import Any, Literal

from oslo_config import cfg, types

from mistral_sched.controls import QUEUE_NAME, QUEUE_RULE
from mistral_sched.job import DEFAULT_QUEUE

_MIB = 1024 * 1024

# About 31 years. Far longer spans overflow timed waits and date arithmetic.
_MAX_SECONDS = 10**9

_RESERVED_TABLES = ("scheduled_jobs", "scheduler_nodes", "scheduler_locks", "scheduler_history")

# Polling is all that the legacy scheduler has, so it polls often.
LEGACY_DEFAULTS = {"fixed_delay": 1.0, "random_delay": 0.0}

IN_ENGINE = ("local", "process", "asyncio")
"""The executors that send jobs nowhere."""

# What allowed_modules may hold besides names.
ANY_MODULE = "*"
OWN_CODE = "."

# Mistral's config file has the same option, scheduler_type, and there this name selects us.
MISTRAL_PLUG_IN = "mistral_sched"
MISTRAL_LEGACY_TABLE = "delayed_calls_v2"
MISTRAL_PACKAGES = ("mistral", "mistral_lib")


class _Seconds(types.Float):
    def __init__(self, *, allow_zero: bool = False) -> None:
        super().__init__(type_name="seconds")
        self._allow_zero = allow_zero

    def __call__(self, value: Any) -> float:
        seconds = float(value)
        if not 0 <= seconds <= _MAX_SECONDS:  # Also true of NaN.
            raise ValueError(f"should be a number of seconds from 0 to {_MAX_SECONDS}")
        if seconds == 0 and not self._allow_zero:
            raise ValueError("should be more than 0 seconds")
        return seconds


_SECONDS, _SECONDS_OR_ZERO = _Seconds(), _Seconds(allow_zero=True)


class _Text(types.String):
    """`check` raises ValueError, or returns the text to use."""

    def __init__(self, check: Callable[[str], str]) -> None:
        super().__init__()
        self._check = check

    def __call__(self, value: Any) -> str:
        if not isinstance(value, str):
            raise ValueError("should be a list of strings")  # only an item gets this far
        return self._check(value)


def _node_name(name: str) -> str:
    if len(name) > 255 or not name.isprintable():
        raise ValueError("should be at most 255 printable characters")
    return name


def _table_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,62}", name):
        raise ValueError(
            "should be at most 63 letters, digits and underscores, not starting with a digit"
        )
    if name.lower() in _RESERVED_TABLES:
        raise ValueError("the scheduler has another use for that table; choose another name")
    return name


def _schema_name(name: str) -> str:
    if not re.fullmatch(r"(?!pg_)[A-Za-z_][A-Za-z0-9_-]{0,62}", name):
        raise ValueError(
            "should be at most 63 letters, digits, dashes and underscores, not starting with "
            "a digit, a dash or pg_"
        )
    return name


def _queue(text: str) -> str:
    return _queue_with(text, r"(:[1-9][0-9]{0,5})?", "one worker or more, as in default,mail:4")


def _route(text: str) -> str:
    return _queue_with(text, r":[\w.-]+", "an executor, as in parse:process,web:asyncio")


def _queue_with(text: str, pattern: str, wanted: str) -> str:
    name, colon, rest = (part.strip() for part in text.partition(":"))
    if not QUEUE_NAME.fullmatch(name):
        raise ValueError(f"the name of a queue should be {QUEUE_RULE}")
    if not re.fullmatch(pattern, colon + rest):
        raise ValueError(f"should give each queue {wanted}")
    return name + colon + rest


def _broker_prefix(prefix: str) -> str:
    if not QUEUE_NAME.fullmatch(prefix) or prefix.partition(".")[0] == "amq":
        raise ValueError(f"should be {QUEUE_RULE}, and not RabbitMQ's own amq")
    return prefix


def _module_name(name: str) -> str:
    if not all(map(str.isidentifier, name.split("."))):
        raise ValueError("should list dotted module names, such as myapp.jobs")
    return name


def _allowed_module(name: str) -> str:
    return name if name in (ANY_MODULE, OWN_CODE) else _module_name(name)


def _option(
    text: str, kind: Any, default: object = None, group: str | None = "scheduler", **more: Any
) -> Any:
    """A field that holds its own `cfg.Opt` arguments. The group None is [DEFAULT]."""
    opt = {"help": text, "type": kind, "default": default, **more}
    return dataclasses.field(repr="secret" not in more, metadata={"group": group, "opt": opt})


@dataclasses.dataclass(frozen=True)
class OptionValues:
    """Durations are in seconds. `Settings` adds what is worked out from these."""

    scheduler_type: Literal["default", "legacy"] = _option(
        "Which scheduler runs jobs. To switch, change this and restart the engines, together or "
        "one at a time; waiting jobs are carried over.",
        types.String(
            choices=[
                ("default", "Runs jobs from local timers and steals those of failed engines."),
                ("legacy", "Polls a table for due jobs."),
                (MISTRAL_PLUG_IN, "The default scheduler, inside OpenStack Mistral."),
            ]
        ),
        "default",
        group=None,
    )
    transport_url: str | None = _option(
        "URL of RabbitMQ, for executor = amqp or broker_wake_ups: "
        "amqp://user:password@host:5672/vhost, or rabbit:// as OpenStack writes it. Separate "
        "several hosts with commas.",
        types.String(),
        group=None,
        secret=True,
    )
    connection: str | None = _option(
        "URL of the store, such as sqlite:///jobs.db, postgresql://user:password@host/db, "
        "mysql+pymysql://user:password@host/db or etcd3://host:2379/prefix. In a config file, "
        "write a dollar sign as $$.",
        types.String(),
        group="database",
        secret=True,
    )
    connection_parameters: str | None = _option(
        "Added to the query of connection, as oslo.db does: name=value&name=value.",
        types.String(),
        group="database",
        secret=True,
    )
    backend_url: str | None = _option(
        "URL of a tooz backend, such as redis://host:6379 or etcd3+http://host:2379, through which "
        "engines notice each other's crashes. If unset, they use the store.",
        types.String(),
        group="coordination",
        secret=True,
    )
    fixed_delay: float = _option(
        "Time between polls of the store. The default scheduler polls only for jobs to steal, so "
        "this does not delay the jobs of a healthy engine. Under the legacy scheduler every job "
        "waits for a poll, and the default is 1.",
        _SECONDS,
        30,
    )
    random_delay: float = _option(
        "Up to this much is added at random to each fixed_delay, so that engines do not poll in "
        "step. Under the legacy scheduler the default is 0.",
        _SECONDS_OR_ZERO,
        3,
    )
    batch_size: int = _option(
        "Most jobs handled in one call to the store. A poll goes on, batch after batch, until "
        "nothing is left to take.",
        types.Integer(min=1, max=10_000),
        1000,
    )
    in_memory_workers: int = _option(
        "Most jobs that one engine runs at once from each queue, unless queues says otherwise. "
        "Further due jobs wait for a free worker.",
        types.Integer(min=1),
        10,
    )
    queues: tuple[str, ...] = _option(
        "The queues that this engine serves, each with its number of workers if that is not "
        "in_memory_workers, as in default,mail:4. Other queues' jobs are left to other engines.",
        types.List(_Text(_queue)),
        [DEFAULT_QUEUE],
    )
    captured_job_timeout: float = _option(
        "How long a capture lasts without being renewed before another engine may steal the job. "
        "An engine renews the captures of its running jobs, so this does not limit how long a job "
        "may take.",
        _SECONDS,
        30,
    )
    pickup_job_after: float = _option(
        "How overdue a job that its live engine has not captured must be before another engine may "
        "steal it.",
        _SECONDS_OR_ZERO,
        60,
    )
    heartbeat_interval: float = _option(
        "How often an engine records that it is alive. Must be below engine_timeout; a third of it "
        "is a good choice.",
        _SECONDS,
        5,
    )
    engine_timeout: float = _option(
        "How long an engine may go without a heartbeat before the others take it for dead.",
        _SECONDS,
        15,
    )
    session_locks: bool = _option(
        "On a SQL store, each engine holds a lock that a peer waits on, so that a crash is noticed "
        "in seconds. Connection poolers and Galera are detected, and left to heartbeats. Turn this "
        "off if anything else makes a session's locks unreliable.",
        types.Boolean(),
        True,
    )
    coordinator: str | None = _option(
        "What decides that an engine is dead: store, tooz, or the name of a plug-in. If unset, "
        "tooz when [coordination] backend_url is set, and otherwise store.",
        types.String(),
    )
    max_in_memory_jobs: int = _option(
        "Most waiting jobs that an engine keeps timers for. It keeps the nearest, and reads the "
        "rest from the store ahead of their time.",
        types.Integer(min=1),
        100_000,
    )
    max_deliveries: int = _option(
        "How many times a job whose engine died is started again before it is failed. This keeps a "
        "job that crashes its process from taking down engine after engine.",
        types.Integer(min=1),
        5,
    )
    max_job_size: int = _option(
        "Most bytes that a job's serialized arguments and context may take. A larger job is "
        "refused when it is scheduled.",
        types.Integer(min=1),
        4 * _MIB,
    )
    failed_job_retention: float | None = _option(
        "How long a failed job is kept, to be inspected or retried, before it is purged. If unset, "
        "it stays until somebody removes it. With 0 it is purged at the first chance.",
        _SECONDS_OR_ZERO,
    )
    finished_job_retention: float = _option(
        "How long to keep a record of each job that this process finishes or cancels, with its "
        "result, unless the job has its own keep. By default there is none.",
        _SECONDS_OR_ZERO,
        0,
    )
    allowed_modules: tuple[str, ...] = _option(
        "Modules, with their submodules, from which jobs may import functions, factories and "
        "serializers. A dot stands for the application's own code: whatever is outside the "
        "standard library and installed distributions. If empty, that code is allowed, and the "
        "package that made the scheduler. A star allows every module, and then whoever can write "
        "to the store can run any code on the engines.",
        types.List(_Text(_allowed_module)),
        [],
    )
    imports: tuple[str, ...] = _option(
        "Modules that every engine, worker, child process and pod imports before its first job, "
        "such as one that sets up logging or an error tracker. If one fails, nothing starts.",
        types.List(_Text(_module_name)),
        [],
    )
    listener_classes: tuple[str, ...] = _option(
        "Dotted paths of listeners to make, with no arguments, such as "
        "mistral_sched.integrations.opentelemetry.TracingListener.",
        types.List(_Text(_module_name)),
        [],
    )
    context_class: str | None = _option(
        "Dotted path of a class or function that, with no arguments, makes the JobContext, such as "
        "mistral_sched.integrations.oslo.context.OsloContext. Without one, a job that was "
        "scheduled with a request context is kept as failed until an engine has it.",
        _Text(_module_name),
    )
    node_name: str = _option(
        "A label for this engine, for people to read, of at most 255 characters. Engines may share "
        "a name: each has an identity of its own.",
        _Text(_node_name),
        sample_default="<pod or host name>",
    )
    legacy_table: str = _option(
        "Table in which the legacy scheduler keeps its jobs. With scheduler_type = mistral_sched, "
        "the default is OpenStack Mistral's delayed_calls_v2.",
        _Text(_table_name),
        "delayed_calls",
    )
    schema: str | None = _option(
        "PostgreSQL schema that holds the scheduler's tables; `db upgrade` creates it. If unset, "
        "the search path decides. Other stores refuse this option.",
        _Text(_schema_name),
    )
    store_timeout: float = _option(
        "Longest that any call to the store may take before it fails as unavailable.", _SECONDS, 10
    )
    executor: str = _option(
        "Where jobs run: local (on the engine's threads), process (in child processes), asyncio "
        "(as tasks on one event loop), amqp (on workers, through RabbitMQ), celery (on a Celery "
        "app's workers), kubernetes (in a pod each), or the name of a plug-in.",
        types.String(),
        "local",
    )
    queue_executors: tuple[str, ...] = _option(
        "The queues that have another executor, as in parse:process,web:asyncio. If queues is "
        "unset, the engine serves these besides default.",
        types.List(_Text(_route)),
        [],
    )
    in_memory_tasks: int = _option(
        "Most jobs that one engine runs at once from a queue whose executor is asyncio, unless "
        "queues says otherwise. Plain functions among them share in_memory_workers threads.",
        types.Integer(min=1),
        1000,
    )
    kill_grace: float = _option(
        "How long a job in a child process has to return once it is told to stop. Then it is "
        "killed.",
        _SECONDS_OR_ZERO,
        5,
    )
    process_max_jobs: int | None = _option(
        "A child process is replaced after so many jobs.", types.Integer(min=1)
    )
    process_max_memory: int | None = _option(
        "A child process is replaced after a job that leaves it with more than so many bytes of "
        "resident memory.",
        types.Integer(min=_MIB),
    )
    role: Literal["engine", "worker"] = _option(
        "What this process becomes when its scheduler is started.",
        types.String(
            choices=[
                ("engine", "Keeps the time of jobs, and runs or sends them."),
                ("worker", "Runs the jobs that engines send."),
            ]
        ),
        "engine",
    )
    celery_app: str | None = _option(
        "Dotted path of the Celery app that an engine sends to, such as myapp.tasks.app.",
        _Text(_module_name),
    )
    broker_prefix: str = _option(
        "Begins the names of queues, exchanges and the Celery task. Clusters that share a virtual "
        "host must each have their own.",
        _Text(_broker_prefix),
        "mistral_sched",
    )
    broker_timeout: float = _option(
        "Longest wait for the broker to connect, answer or confirm. Also the period of AMQP "
        "heartbeats.",
        _SECONDS,
        10,
    )
    broker_wake_ups: bool = _option(
        "Wake engines through the broker at transport_url, whatever the executor. It is for "
        "Galera, and for MariaDB and MySQL behind a proxy or with several users. Set it in "
        "clients too.",
        types.Boolean(),
        False,
    )
    quorum_queues: bool = _option(
        "With executor = amqp, declare quorum queues, which outlast the loss of one node of a "
        "RabbitMQ cluster.",
        types.Boolean(),
        False,
    )
    resend_after: float = _option(
        "How long a message must have been out of its queue, with its job unclaimed, before it is "
        "sent again. Time spent in a backlog does not count.",
        _SECONDS,
        5,
    )
    send_deadline: float = _option(
        "How long a due job waits for a broker that is down before it is kept as failed.",
        _SECONDS,
        3600,
    )
    pod_template: str | None = _option(
        "A YAML or JSON file with the Pod that each job gets. Its container named job has "
        "mistral-sched as its command or entry point.",
        types.String(),
        group="kubernetes",
    )
    namespace: str | None = _option(
        "Where pods are created. If unset, the namespace of the kubeconfig or the service account.",
        types.String(regex=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$"),
        group="kubernetes",
    )
    kubeconfig: str | None = _option(
        "Path of a kubeconfig. If unset, the KUBECONFIG variable, else the service account of this "
        "pod, else ~/.kube/config.",
        types.String(),
        group="kubernetes",
    )
    start_timeout: float = _option(
        "How long a pod may take to claim its job. Then it is replaced. That costs the job a "
        "delivery only if the pod's container has run.",
        _SECONDS,
        300,
        group="kubernetes",
    )
    keep_failed_pods: bool = _option(
        "Leave the pods of failed attempts, for their logs. You must then delete them.",
        types.Boolean(),
        False,
        group="kubernetes",
    )


OPTIONS: dict[str | None, list[cfg.Opt]] = {}
"""By group."""
for _field in dataclasses.fields(OptionValues):
    _opt = cfg.Opt(_field.name, **_field.metadata["opt"])
    OPTIONS.setdefault(_field.metadata["group"], []).append(_opt)

# oslo.messaging's own options for TLS, with their older names. They apply to transport_url.
RABBIT_GROUP = "oslo_messaging_rabbit"
RABBIT_TLS_OPTS: list[cfg.Opt] = [
    cfg.StrOpt("ssl", deprecated_name="rabbit_use_ssl"),
    cfg.StrOpt("ssl_ca_file", deprecated_name="kombu_ssl_ca_certs"),
    cfg.StrOpt("ssl_cert_file", deprecated_name="kombu_ssl_certfile"),
    cfg.StrOpt("ssl_key_file", deprecated_name="kombu_ssl_keyfile"),
]


def list_opts() -> list[tuple[str | None, list[cfg.Opt]]]:
    """Return copies of the options by group, for oslo-config-generator."""
    return copy.deepcopy(list(OPTIONS.items()))


def register_opts(conf: cfg.ConfigOpts) -> None:
    """Register the options that `conf` lacks, so that `conf.set_override` can set them.

    The scheduler does not need this. A host that defines some of the same names itself must
    register its own first: oslo.config refuses a second, different definition.
    """
    for group, opts in list_opts():
        for opt in opts:
            if not is_registered(conf, opt.dest, group):
                conf.register_opt(opt, group)


def is_registered(conf: cfg.ConfigOpts, name: str, group: str | None) -> bool:
    if group is None:
        return name in conf
    return group in conf and name in conf[group]
