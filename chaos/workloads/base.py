"""What a workload implements, and what every job reports."""

from __future__ import annotations

import abc
import contextlib
import itertools
import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from chaos import history
from chaos.checker import Rule, result_of
from chaos.values import Cargo, Outcome, describe, new_cargo, new_outcome
from mistral_sched import Scheduler, SchedulerJob, current_job

if TYPE_CHECKING:
    from chaos.rigs.base import Rig

KEPT_SHARE = 0.3
_TYPED_SHARE = 0.8
_KEEP = 7 * 86400  # longer than any run

_numbers = itertools.count()
_thread = threading.local()


class Workload(abc.ABC):
    weight: float = 1
    """Its share of the calls to `submit`."""
    needs: frozenset[str] = frozenset()
    """It is left out unless the rig offers all of these."""
    rules: Sequence[Rule] = ()
    """Checked besides the checker's own."""

    def install(self, rig: Rig) -> None:  # noqa: B027
        """Called in the harness, before any engine starts."""

    def connect(self, url: str) -> None:  # noqa: B027
        """Called in each process, with its own way to the store."""

    @abc.abstractmethod
    def submit(self, scheduler: Scheduler, rng: random.Random) -> int:
        """Schedule some jobs, and return about how many. It may raise StoreUnavailable."""

    def wind_down(self, client: Scheduler) -> None:  # noqa: B027
        """Called in the harness after the last fault, to end whatever would go on making jobs."""

    def collect(self, rig: Rig) -> None:  # noqa: B027
        """Called in the harness after the last job, to record what only the store knows."""


def new_name(func: Callable[..., object]) -> str:
    """The time sets apart two processes that had the same id, such as an executor's children."""
    return f"{func.__name__}-{os.getpid()}-{time.monotonic():.0f}-{next(_numbers)}"


def new_duration(rng: random.Random) -> float:
    """Most are instant. A few outlast every timeout, and so depend on their renewals."""
    return rng.choices((0.0, rng.uniform(0.05, 0.4), rng.uniform(2, 4)), (92, 7.7, 0.3))[0]


def new_job(
    func: Callable[..., object],
    rng: random.Random,
    arguments: dict[str, Any] | None = None,
    controls: dict[str, Any] | None = None,
    delay: float | None = None,
    kept_share: float = 0,
    typed_share: float = _TYPED_SHARE,
    **promises: Any,
) -> SchedulerJob:
    """A job with a name of its own as its key. `promises` go into its `submit` event.

    `func` takes `name`, `seconds` and `cargo`, besides `arguments`. If the job may be kept, `func`
    must give `own_result` as its result.
    """
    name = new_name(func)
    if delay is None:
        delay = rng.choice((0, rng.uniform(0, 3)))
    seconds = new_duration(rng)
    if rng.random() < kept_share:
        controls, promises["kept"] = {"keep": _KEEP, **(controls or {})}, True
    typed = rng.random() < typed_share
    cargo = new_cargo(rng) if typed else None
    sent = describe(cargo)  # before the scheduler has seen it
    given = {"name": name, "seconds": seconds, "cargo": cargo, **(arguments or {})}
    job = SchedulerJob.call(func, **given) if typed else SchedulerJob(0, None, func, given)
    history.record(
        "submit", job=name, due=history.now() + delay, typed=typed, cargo=sent, **promises
    )
    return job.options(run_after=delay, **{"key": name, **(controls or {})})


def own_result(name: str, cargo: Cargo) -> Outcome:
    attempt = current_job().attempt
    stamp = result_of(name, attempt)
    result = new_outcome(stamp) if cargo else stamp
    history.record("returned", job=name, attempt=attempt, value=describe(result))
    return result


def report_start(name: str, cargo: object, **details: Any) -> None:
    history.record(
        "start", job=name, attempt=current_job().attempt, cargo=describe(cargo), **details
    )


@contextlib.contextmanager
def reported(name: str, seconds: float, cargo: Cargo) -> Iterator[None]:
    attempt = current_job().attempt
    report_start(name, cargo, idle_since=getattr(_thread, "ended_at", 0))
    if seconds:
        time.sleep(seconds)
    yield
    history.record("end", job=name, attempt=attempt)
    _thread.ended_at = history.now()
