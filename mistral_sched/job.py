"""Jobs as users see them: the one they ask for, and the one that is stored."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal, Protocol

State = Literal["waiting", "running", "failed"]


@dataclass(slots=True)
class SchedulerJob:
    """A call to make later. It is checked when it is scheduled.

    Attributes:
        run_after: The delay, in seconds or as a timedelta. A negative one means now.
        target_factory_func_name: A function, or its dotted path, that returns the object
            whose method `func_name` is.
        func_name: A module-level function or its dotted path; with a factory, a method's name.
        func_args: Keyword arguments. They are stored as JSON.
        func_arg_serializers: For each argument that JSON cannot hold, the dotted path of a
            class with `serialize(value)` and `deserialize(data)`.
        key: A label to find the job by. It need not be unique.
        run_at: An aware datetime, instead of `run_after`.
    """

    run_after: float | timedelta = 0
    target_factory_func_name: str | Callable[[], object] | None = None
    func_name: str | Callable[..., object] | None = None
    func_args: Mapping[str, Any] | None = field(default=None, repr=False)
    func_arg_serializers: Mapping[str, str] | None = None
    key: str | None = None
    _: KW_ONLY
    run_at: datetime | None = None


@dataclass(slots=True)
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
    """A failed job's traceback, or the reason why it could not be run."""

    @property
    def func_args(self) -> dict[str, Any]:
        """The arguments as stored, that is, after their serializers."""
        return dict(json.loads(self._arguments or "{}") or {})


class JobContext(Protocol):
    """Carries the caller's request context to the job."""

    def save(self) -> Any:
        """Return the current context as JSON values, or None. Called by `schedule()`."""

    def restore(self, saved: Any) -> AbstractContextManager[object]:
        """Make `saved` current while the job runs. It is None if nothing was saved."""
