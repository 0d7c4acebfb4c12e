"""What runs in each process under test."""

from __future__ import annotations

import contextlib
import logging
import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chaos import history
from chaos.workloads import WORKLOADS
from mistral_sched import Listener, Scheduler, StoreUnavailable, create_scheduler

_TIME, _TIME_NS = time.time, time.time_ns


@dataclass(frozen=True)
class Setting:
    directory: Path
    workloads: Sequence[str]
    fenced: bool

    @property
    def producing(self) -> Path:
        """Jobs are scheduled for as long as this file exists."""
        return self.directory / "producing"


@contextlib.contextmanager
def serve(setting: Setting, body: Callable[..., Any], url: str, **options: Any) -> Iterator[object]:
    """Prepare the process, and live in the context manager `body(url, **options)`."""
    logging.getLogger().setLevel(logging.INFO)
    history.reserve(setting.directory, os.getpid())
    _prepare(setting, url, os.getpid())
    if options.get("executor") == "process":
        options["listeners"] = [_PrepareChild(setting, url)]
    with body(url, **options) as served:
        yield served


def _prepare(setting: Setting, url: str, engine: int) -> Listener:
    history.begin(setting.directory, engine)
    for name in setting.workloads:
        WORKLOADS[name].connect(url)
    if not setting.fenced:
        _remove_fencing()
    return Listener()


@dataclass
class _PrepareChild(Listener):
    """A child unpickles this as it starts."""

    setting: Setting
    url: str

    def for_child(self) -> Listener:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _prepare, (self.setting, self.url, os.getpid())


@contextlib.contextmanager
def producer(
    setting: Setting, seed: str, rate: float, engine: bool, url: str, **options: Any
) -> Iterator[Scheduler]:
    """An engine, or else a client, that schedules `rate` jobs a second."""
    scheduler = create_scheduler(url, **options)
    stopping = threading.Event()
    # Each process of a slot gets other jobs than the one before it.
    rng = random.Random(f"{seed} {len(list(setting.directory.glob('*.history')))}")
    thread = threading.Thread(target=_produce, args=(scheduler, setting, rng, rate, stopping))
    with scheduler if engine else contextlib.nullcontext():
        thread.start()
        yield scheduler
        stopping.set()
        thread.join()


def _produce(
    scheduler: Scheduler,
    setting: Setting,
    rng: random.Random,
    rate: float,
    stopping: threading.Event,
) -> None:
    workloads = [WORKLOADS[name] for name in setting.workloads]
    weights = [workload.weight for workload in workloads]
    next_at = time.monotonic()
    while setting.producing.exists() and not stopping.wait(max(next_at - time.monotonic(), 0)):
        try:
            count = rng.choices(workloads, weights)[0].submit(scheduler, rng)
        except StoreUnavailable:
            count = 10
        next_at = max(next_at, time.monotonic() - 1) + count / rate  # catch up, but not for long
    history.record("quiet")


def skew_clock(_served: object, seconds: float) -> None:
    time.time = lambda: _TIME() + seconds
    time.time_ns = lambda: _TIME_NS() + int(seconds * 1e9)


def _remove_fencing() -> None:
    """Make `complete(session)` trust whoever calls it, as a scheduler with no tokens must."""
    from mistral_sched.engine.current import CurrentJob

    fenced = CurrentJob._remove_in
    CurrentJob._remove_in = lambda *args: fenced(*args) or True
