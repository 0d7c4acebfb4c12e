"""A contender in a process of its own, so that no two share an interpreter."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pkgutil
import sys
import time
import traceback
from collections.abc import Sized
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from benchmarks import contenders, job, release, workflow_job
from benchmarks.checks import BenchmarkError
from benchmarks.contenders import Entry
from benchmarks.contenders.base import Load, Plan

PATIENCE = 400  # behind an old snapshot, a peer takes minutes over its backlog


class Process:
    def __init__(self, entry: Entry, url: str, options: dict[str, Any]) -> None:
        self.is_client = options.get("client", False)
        site = release.site() if entry.released else None
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, site, entry.path, url, options)
        )
        self._process.start()
        theirs.close()

    def call(self, method: str, *args: Any) -> Any:
        self.send(method, *args)
        return self.receive()

    def send(self, method: str, *args: Any) -> None:
        self._pipe.send((method, args))

    def has_answered(self) -> bool:
        return self._pipe.poll()

    def receive(self) -> Any:
        if not self._pipe.poll(PATIENCE):
            raise BenchmarkError(f"the contender did not answer in {PATIENCE} s")
        result, error = self._pipe.recv()
        if error:
            raise BenchmarkError(error)
        return result

    def megabytes(self) -> float:
        return psutil.Process(self._process.pid).memory_info().rss / 1e6

    def threads(self) -> int:
        return psutil.Process(self._process.pid).num_threads()

    def freeze(self) -> None:
        psutil.Process(self._process.pid).suspend()

    def kill(self) -> None:
        if self._process.is_alive():
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        self._process.kill()
        self._process.join()


class _Host:
    """Answers calls in the contender's process. Those that it lacks go to the contender."""

    def __init__(self, path: str, url: str, options: dict[str, Any]) -> None:
        self._contender = pkgutil.resolve_name(path)(url, **options)
        self._plans: list[Plan] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._contender, name)

    def produce(self, load: Load) -> tuple[float, int]:
        plan = Plan(load)
        self._plans.append(plan)
        self._contender.produce(plan)
        return plan.began, len(plan.due)

    def started(self, wanted: int, timeout: float) -> int:
        """Wait until so many jobs have started here. Return how many have."""
        return _await_length(job.starts, wanted, timeout)

    def ended(self, wanted: int, timeout: float) -> int:
        """As `started`, for the workflows that have their result."""
        return _await_length(workflow_job.ends, wanted, timeout)

    def take_notes(self) -> tuple[list[tuple[int, float]], list[workflow_job.End]]:
        """The starts and the ends since the last call. `Trial.run` cannot be used after it."""
        notes = job.starts.copy(), workflow_job.ends.copy()
        job.starts.clear()
        workflow_job.ends.clear()
        return notes

    def hold_jobs(self, hold: bool) -> None:
        (workflow_job.may_return.clear if hold else workflow_job.may_return.set)()

    def cpu_seconds(self) -> float:
        return time.process_time()

    def history(self, first: int) -> tuple[dict[int, float], list[tuple[int, float]]]:
        plans = [plan for plan in self._plans if plan.load.first >= first]
        due = {number: at for plan in plans for number, at in plan.due.items()}
        return due, [start for start in job.starts if start[0] >= first]


def _await_length(notes: Sized, wanted: int, timeout: float) -> int:
    deadline = time.monotonic() + timeout
    while len(notes) < wanted and time.monotonic() < deadline:
        time.sleep(0.005)
    return len(notes)


def _use_release(site: Path) -> None:
    """Its own contenders are used too, because they reach into it to fill tables and time polls."""
    if "mistral_sched" in sys.modules:
        raise BenchmarkError("this checkout was imported before the release")
    sys.path.insert(0, str(site))
    contenders.__path__.insert(0, str(site / "benchmarks" / "contenders"))


def _serve(
    pipe: Connection, site: Path | None, path: str, url: str, options: dict[str, Any]
) -> None:
    if site:
        _use_release(site)
    host = None
    while True:
        try:
            method, args = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            host = host or _Host(path, url, options)
            pipe.send((getattr(host, method)(*args), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))
