"""One contender on one fresh database, for one scenario."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.checks import BenchmarkError, check_exactly_once, check_in_order
from benchmarks.contenders import Entry
from benchmarks.contenders.base import Load
from benchmarks.databases import Database
from benchmarks.process import PATIENCE, Process

_WARM_UP = Load(count=32, producers=16)
_NUMBERS_PER_LOAD = 10**7


class Outcome(NamedTuple):
    jobs: int
    began: float
    stored: float
    """When the last call returned."""
    first_start: float
    ended: float
    """When every job had run and been removed."""
    lateness: list[float]
    """Of each job, in milliseconds."""
    statements: float | None
    """Per job, from when they fell due together or else from the first call."""
    shares: list[int]
    """How many jobs each process ran."""


class Trial(contextlib.ExitStack):
    def __init__(
        self, entry: Entry, options: dict[str, Any], db: Database, quick: bool, typed: bool = True
    ) -> None:
        """Without `typed`, ours runs the untyped jobs with which the last release is timed."""
        super().__init__()
        self.entry = entry
        self.db = db
        self.quick = quick
        self.engines: list[Process] = []
        self.options = options
        self._typed = typed
        self._first = 0
        self._started = 0

    def start(
        self, engines: int = 1, warm_up: bool = True, settle: bool = True, **options: Any
    ) -> list[Process]:
        """Start engines, and run a few jobs on each so that its connections are open."""
        new = [Process(self.entry, self.db.url, self.options | options) for _ in range(engines)]
        for engine in new:
            self.callback(engine.kill)
        if not self.engines:
            new[0].call("install")
        self.engines += new
        for engine in new:
            engine.call("start")
        self.db.check_durable()
        if warm_up:
            self.run(_WARM_UP, new)
        if settle:
            self.db.settle()
        return new

    def start_client(self, **options: Any) -> Process:
        """Start a process that stores jobs, and runs none."""
        (client,) = self.start(warm_up=False, client=True, **options)
        return client

    def start_for(self, load: Load) -> Process:
        """Start one engine, and warm it up on the load's own feature."""
        (engine,) = self.start(warm_up=False)
        self.run(Load(count=_WARM_UP.count, feature=load.feature, keys=load.keys))
        self.db.settle()
        return engine

    def produce(self, load: Load, producers: list[Process]) -> tuple[float, int]:
        """Return when the first call began, and how many jobs were stored."""
        if load.kind == "typed" and not self._typed:
            load = dataclasses.replace(load, kind="untyped")
        for engine in producers:
            engine.send("produce", dataclasses.replace(load, first=self._first))
            self._first += _NUMBERS_PER_LOAD
        began, counts = zip(*[engine.receive() for engine in producers], strict=True)
        return min(began), sum(counts)

    def run(
        self,
        load: Load,
        producers: list[Process] | None = None,
        drain: bool = True,
        after_storing: Callable[[], object] = lambda: None,
    ) -> Outcome:
        """Put the load on each producer, and check that each job runs exactly once."""
        first, before = self._first, self.db.statements()
        began, jobs = self.produce(load, producers or self.engines)
        stored = time.time()
        after_storing()
        if load.due_at is not None:
            before = self.db.statements()
        self._await_starts(jobs)
        while drain and not self.db.is_empty(self.entry.table):
            if time.time() > stored + PATIENCE:
                raise BenchmarkError("jobs that have run were never removed")
            time.sleep(0.002)
        ended, after = time.time(), self.db.statements()

        histories = [engine.call("history", first) for engine in self.engines]
        due = {number: at for theirs, _ in histories for number, at in theirs.items()}
        starts = [start for _, theirs in histories for start in theirs]
        check_exactly_once(list(due), [number for number, _ in starts])
        if load.feature == "serial":
            in_time = [number for number, _ in sorted(starts, key=lambda start: start[1])]
            check_in_order(in_time, dataclasses.replace(load, first=first).key)
        lateness = [1000 * (at - due[number]) for number, at in starts]
        statements = None if after is None or before is None else (after - before) / jobs
        shares = [len(theirs) for _, theirs in histories]
        first_start = min(at for _, at in starts)
        return Outcome(jobs, began, stored, first_start, ended, lateness, statements, shares)

    def _await_starts(self, jobs: int) -> None:
        self._started += jobs
        deadline = time.monotonic() + PATIENCE
        running = [engine for engine in self.engines if not engine.is_client]
        pause = PATIENCE if len(running) == 1 else 0.005
        while sum(e.call("started", self._started, pause) for e in running) < self._started:
            if time.monotonic() > deadline:
                return  # the check says which are missing
