"""Jobs as users see them: the one they ask for, and the one that is stored."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime, timedelta, timezone
from types import FunctionType
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Protocol, TypedDict

from mistral_sched.errors import InvalidJob
from mistral_sched.reprs import shown
from mistral_sched.typed import NOTES, to_stored

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = ParamSpec("P")

State = Literal["waiting", "running", "failed"]
IfWaiting = Literal["add", "skip", "replace"]

DEFAULT_QUEUE = "default"
DEFAULT_MAX_DELAY = 3600.0
DECLARED = "__job_defaults__"
"""The attribute of a function in which `job_defaults` leaves its options."""
OWN_CHECK = "__check_job__"
"""The attribute in which a wrapper may say how to check stored arguments, for `check --jobs`."""


class _ByMeaning:
    """A stored option equals the one that was given, though that may have had a timedelta."""

    __slots__ = ()

    def _meaning(self) -> tuple[object, ...]:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByMeaning) and self._meaning() == other._meaning()

    def __hash__(self) -> int:
        return hash(self._meaning())


def _seconds(span: Any) -> Any:
    return span.total_seconds() if isinstance(span, timedelta) else span


@dataclass(frozen=True, slots=True, eq=False)
class Retry(_ByMeaning):
    """When to try again a job that raises or times out.

    Attributes:
        attempts: How many times it may fail, the first included, before it is kept as failed.
        delay: The wait after the first failure, in seconds or as a timedelta.
        backoff: Each wait is this many times the last.
        max_delay: The longest wait. Below it, up to a quarter is added to each at random.
    """

    attempts: int = 3
    delay: float | timedelta = 1
    backoff: float = 2
    max_delay: float | timedelta | None = None

    def _meaning(self) -> tuple[object, ...]:
        delay, most = _seconds(self.delay), _seconds(self.max_delay)
        if most is None and isinstance(delay, int | float):
            most = max(delay, DEFAULT_MAX_DELAY)
        return Retry, self.attempts, delay, self.backoff, most


@dataclass(frozen=True, slots=True, eq=False)
class Limit(_ByMeaning):
    """Bounds, across the whole cluster, the jobs that share a name. Give one number or both.

    Attributes:
        name: What is limited, such as a customer or an API.
        concurrent: At most so many run at once.
        rate: At most so many start in any span of `per`.
        per: In seconds or as a timedelta.
    """

    name: str
    concurrent: int | None = None
    rate: int | None = None
    per: float | timedelta = 1

    def _meaning(self) -> tuple[object, ...]:
        return Limit, self.name, self.concurrent, self.rate, _seconds(self.per)


class Defaults(TypedDict, total=False):
    """The options that a function can declare."""

    queue: str
    retry: Retry | None
    timeout: float | timedelta | None
    priority: int
    limit: Limit | None
    keep: float | timedelta | None
    expire_after: float | timedelta | None


class _Keywords(Defaults, total=False):
    run_at: datetime | None
    if_waiting: IfWaiting
    serial: bool


class _Options(_Keywords, total=False):
    run_after: float | timedelta
    key: str | None


_OPTION_NAMES = _Options.__annotations__


def declared_on(target: object) -> Mapping[str, Any]:
    """A partial, or a decorator's object, has the defaults of the function that it holds."""
    if hasattr(target, DECLARED):
        return getattr(target, DECLARED, {})
    if isinstance(target, functools.partial):
        return declared_on(target.func)
    if not (callable(target) and hasattr(target, "__wrapped__")):
        return getattr(type(target).__call__, DECLARED, {})
    return getattr(inspect.unwrap(target, stop=lambda f: hasattr(f, DECLARED)), DECLARED, {})


@dataclass(init=False, repr=False)
class SchedulerJob:
    """A call to make later. It is checked when it is scheduled.

    An option that is not given comes from the function's `job_defaults`, or else from this class.

    Attributes:
        run_after: The delay, in seconds or as a timedelta. A negative one means now.
        target_factory_func_name: A function, or its dotted path, that returns the object
            whose method `func_name` is.
        func_name: A module-level callable or its dotted path; with a factory, a method's name.
        func_args: Keyword arguments. They are stored as JSON.
        func_arg_serializers: For each argument that JSON cannot hold, a class with
            `serialize(value)` and `deserialize(data)`, or its dotted path.
        key: A label to find the job by. It need not be unique.
        run_at: An aware datetime, instead of `run_after`.
        retry: When to try again after a failure. By default, never.
        if_waiting: What to do if a job with this key is waiting: "add" this one too, "skip" this
            one, or "replace" the other. A running job does not count.
        serial: Serial jobs with one key run one at a time in the whole cluster, in due order.
        priority: From -100 to 100. Of the due jobs in a queue, the highest starts first.
        timeout: An attempt that takes longer is told to stop, and counts as a failure.
        queue: Only the engines that serve this queue run the job.
        limit: The job waits, holding no worker, until this lets it start.
        keep: For how long to keep a record of how it ended, with its result. By default,
            `finished_job_retention` in the process that ends it.
        expire_after: No attempt starts once so long has passed since the job was first due.
        typed: `func_args` become the types that the function's annotations name. See `call`.
    """

    run_after: float | timedelta = 0
    target_factory_func_name: str | Callable[[], object] | None = None
    func_name: str | Callable[..., object] | None = None
    func_args: Mapping[str, Any] | None = field(default=None, repr=False)
    func_arg_serializers: Mapping[str, str | Callable[[], object]] | None = None
    key: str | None = None
    _: KW_ONLY
    run_at: datetime | None = None
    retry: Retry | None = None
    if_waiting: IfWaiting = "add"
    serial: bool = False
    priority: int = 0
    timeout: float | timedelta | None = None
    queue: str = DEFAULT_QUEUE
    limit: Limit | None = None
    keep: float | timedelta | None = None
    expire_after: float | timedelta | None = None
    typed: bool = False

    __repr__ = shown

    def __init__(
        self,
        run_after: float | timedelta = 0,
        target_factory_func_name: str | Callable[[], object] | None = None,
        func_name: str | Callable[..., object] | None = None,
        func_args: Mapping[str, Any] | None = None,
        func_arg_serializers: Mapping[str, str | Callable[[], object]] | None = None,
        key: str | None = None,
        *,
        typed: bool = False,
        **options: Unpack[_Keywords],
    ) -> None:
        """Only the options that are set become attributes of the instance."""
        self.run_after = run_after
        self.target_factory_func_name = target_factory_func_name
        self.func_name = func_name
        self.func_args = func_args
        self.func_arg_serializers = func_arg_serializers
        self.key = key
        self.typed = typed
        if func_name.__dict__ if type(func_name) is FunctionType else callable(func_name):
            options = {**declared_on(func_name), **options}  # type: ignore[typeddict-item]
        for name in options:
            if name not in _OPTION_NAMES:
                raise TypeError(f"SchedulerJob has no argument {name!r}")
            setattr(self, name, options[name])  # type: ignore[literal-required]

    @classmethod
    def call(cls, func: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> SchedulerJob:
        """A job that calls `func` with exact copies of these arguments.

        Raises:
            InvalidJob: An argument is missing, unknown, of the wrong type, or cannot be stored.
        """
        return cls(0, None, func, to_stored(func, args, kwargs), typed=True)

    def options(self, **options: Unpack[_Options]) -> SchedulerJob:
        """A copy with these fields changed."""
        for name in options:
            if name not in _OPTION_NAMES:
                raise InvalidJob(f"a job has no option {name}; use {', '.join(_OPTION_NAMES)}")
        copy = object.__new__(type(self))
        copy.__dict__ = {**self.__dict__, **options}
        return copy


@dataclass(frozen=True, slots=True)
class FailedAttempt:
    """One of a job's `errors`."""

    attempt: int
    failed_at: datetime
    node: str
    exception_class: str
    """As a traceback names it, such as "ValueError" or "httpx.ReadTimeout"."""
    traceback: str = field(repr=False)
    """If nothing was raised, as after a crash, the reason."""
    started_at: datetime | None = None
    """None if the job did not start, or nobody saw it start."""


def errors_in(text: str | None) -> list[FailedAttempt]:
    """From the column `errors`. If that is corrupt, the rest of the job is still worth seeing."""
    try:
        return [
            FailedAttempt(**entry | {k: datetime.fromtimestamp(entry[k], timezone.utc) for k in at})
            for entry in json.loads(text or "[]")
            for at in [{"failed_at", "started_at"}.intersection(entry)]
        ]
    except (ValueError, TypeError, LookupError, ArithmeticError, OSError, RecursionError):
        return []


def arguments_in(text: str | None) -> dict[str, Any]:
    arguments = dict(json.loads(text or "{}") or {})
    arguments.pop(NOTES, None)
    return arguments


@dataclass(slots=True, repr=False)
class StoredJob:
    """A job as the store held it at one moment. Its context is never exposed."""

    id: str
    state: State
    run_at: datetime
    attempt: int
    """How many times the job has been started."""
    key: str | None
    func_name: str
    target_factory_func_name: str | None
    _arguments: str | None = field(repr=False)
    owner: str | None = None
    """The identity of the engine that holds the job's timer or capture."""
    captured_at: datetime | None = None
    failed_at: datetime | None = None
    error: str | None = field(default=None, repr=False)
    """The traceback of the last failure, or the reason why the job could not be run."""
    queue: str = DEFAULT_QUEUE
    priority: int = 0
    serial: bool = False
    failures: int = 0
    """How many attempts have raised or timed out. Those lost with their engine do not count."""
    blocked: bool = False
    """It waits for its turn among the jobs with its key."""
    limit: Limit | None = None
    progress: Any = field(default=None, repr=False)
    """What the job last reported, as of its last renewal."""
    cancelled: bool = False
    """It was cancelled as it ran, and so is told to stop."""
    retry: Retry | None = None
    if_waiting: IfWaiting = "add"
    timeout: float | None = None
    keep: float | None = None
    expire_after: float | None = None
    typed: bool = False
    expires_at: datetime | None = None
    _errors: str | None = field(default=None, repr=False)
    parent: str | None = None
    """The id of the job whose `gather` made it."""
    waits_for: Literal["sleep", "signal", "children"] | None = None
    """If it has stopped in a `sleep`, a `receive` or a `gather`."""

    __repr__ = shown

    @property
    def func_args(self) -> dict[str, Any]:
        """The arguments as stored, that is, after their serializers."""
        return arguments_in(self._arguments)

    @property
    def errors(self) -> list[FailedAttempt]:
        """Its last ten failed attempts, the latest last."""
        return errors_in(self._errors)


@dataclass(slots=True, repr=False)
class FinishedJob:
    """How a job ended."""

    id: str
    outcome: Literal["done", "cancelled", "expired", "failed"]
    """Only a schedule's `last_run` can be "failed": a failed job is still a `StoredJob`."""
    result: Any = field(repr=False)
    """As JSON values."""
    started_at: datetime | None
    finished_at: datetime
    attempt: int
    node: str
    """The name of the process that ended it."""
    func_name: str
    key: str | None
    """A schedule's `last_run` has none."""
    queue: str
    recurring: str | None
    """The name of the schedule that made it."""
    error: str | None = field(default=None, repr=False)
    """Why its result was not kept, or in one line why it failed."""
    node_id: str | None = None
    """It tells apart processes with one name. A job that was cancelled as it waited has none."""
    func_args: dict[str, Any] | None = field(default=None, repr=False)
    """As `StoredJob` has them. None for a `last_run`, and if the store had no room for them."""
    scheduled_at: datetime | None = None
    errors: list[FailedAttempt] = field(default_factory=list)
    """Its last ten failed attempts, the latest last."""

    __repr__ = shown


@dataclass(slots=True)
class RecurringJob:
    """A schedule as the store held it at one moment."""

    name: str
    func_name: str
    queue: str
    cron: str | None
    every: float | None
    """Seconds between ticks, if there is no `cron`."""
    timezone: str
    catch_up: bool
    next_run_at: datetime
    error: str | None = None
    """Why the schedule has stopped: it cannot tick, or its last run could not start."""
    paused: bool = False
    last_run: FinishedJob | None = None
    """The latest run to end."""


@dataclass(frozen=True, slots=True)
class Health:
    started: bool
    problems: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


class JobContext(Protocol):
    """Carries the caller's request context to the job.

    It may also have these:
        redact(saved): Returns `saved` without its secrets, to be kept with a job that has failed.
            Without it the whole context is erased, and the job cannot be retried.
        thread_local: True if the context is kept for each thread, and not in a `ContextVar`. The
            tasks of an event loop would share it, so it is refused under asyncio.
    """

    def save(self) -> Any:
        """Return the current context as JSON values, or None. Called by `schedule()`."""

    def restore(self, saved: Any) -> AbstractContextManager[object]:
        """Make `saved` current while the job runs. It is None if nothing was saved."""
