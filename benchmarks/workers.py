"""Measure remote workers over RabbitMQ, child processes, and Celery beside them."""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks import release, worker_job
from benchmarks.checks import BenchmarkError, check_exactly_once
from benchmarks.databases import Database, Databases
from benchmarks.worker_celery import make_app
from mistral_sched import SchedulerJob, create_scheduler
from mistral_sched.stores.sql.migrate import upgrade
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import wait_until

_PATIENCE = 120
_THREADS = 10
_KILL_GRACE = 2


class Start(NamedTuple):
    number: int
    pid: int
    time: float


class Fleet(contextlib.ExitStack):
    """Worker processes with a queue of their own, and the file in which jobs note their starts."""

    def __init__(self, broker_url: str) -> None:
        super().__init__()
        self.broker_url = broker_url
        self.name = f"bench-{uuid.uuid4().hex[:8]}"
        self._directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._starts = self._directory / "starts"
        self._starts.touch()

    def spawn(self, *command: str, **variables: str) -> None:
        environment = {**os.environ, worker_job.STARTS: str(self._starts), **variables}
        log = self.enter_context((self._directory / "log").open("ab"))
        process = subprocess.Popen(
            [sys.executable, "-m", *command], env=environment, stdout=log, stderr=log
        )
        self.callback(process.wait)
        self.callback(process.terminate)

    def collect(self, count: int) -> list[Start]:
        """Wait for jobs 0 to `count` - 1, check that each ran once, and forget them."""
        size, log = count * worker_job.RECORD.size, self._directory / "log"
        wait_until(lambda: self._starts.stat().st_size >= size, _PATIENCE, log.read_text)
        starts = [Start(*row) for row in worker_job.RECORD.iter_unpack(self._starts.read_bytes())]
        self._starts.write_bytes(b"")
        check_exactly_once(list(range(count)), [start.number for start in starts])
        return starts


class Ours(Fleet):
    def __init__(self, broker_url: str, db: Database, workers: int) -> None:
        super().__init__(broker_url)
        upgrade(db.url)
        db.check_durable()
        self._db = db
        for _ in range(workers):
            self.spawn(
                *("mistral_sched", "worker", f"--concurrency={_THREADS}"),
                OS_DATABASE__CONNECTION=db.url,
                OS_DEFAULT__TRANSPORT_URL=broker_url,
                OS_SCHEDULER__EXECUTOR="amqp",
                OS_SCHEDULER__BROKER_PREFIX=self.name,
            )
        options = {"executor": "amqp", "transport_url": broker_url, "broker_prefix": self.name}
        self.scheduler = self.enter_context(create_scheduler(db.url, **options))
        ready: set[int] = set()
        deadline = time.monotonic() + _PATIENCE
        while len(ready) < workers:
            if time.monotonic() > deadline:
                raise BenchmarkError(f"only {len(ready)} of {workers} workers took jobs")
            ready |= {start.pid for start in self.run(40, 0.01, per_call=40)[1]}

    def run(self, count: int, seconds: float, per_call: int) -> tuple[float, list[Start]]:
        """Jobs a second, from the first call until every job has run and been removed."""
        began = time.time()
        for first in range(0, count, per_call):
            numbers = range(first, min(first + per_call, count))
            self.scheduler.schedule_many(job(number, seconds) for number in numbers)
        starts = self.collect(count)
        wait_until(lambda: self._db.is_empty("scheduled_jobs"), _PATIENCE, "jobs to be removed")
        return count / (time.time() - began), starts


class InProcesses(Ours):
    """An engine in this process, with so many children."""

    def __init__(self, db: Database, children: int) -> None:
        Fleet.__init__(self, "")
        upgrade(db.url)
        self._db = db
        os.environ[worker_job.STARTS] = str(self._starts)
        (self._directory / "log").touch()
        options = {"executor": "process", "in_memory_workers": children, "kill_grace": _KILL_GRACE}
        self.scheduler = self.enter_context(create_scheduler(db.url, **options))
        while len({start.pid for start in self.run(2 * children, 0.3, 10)[1]}) < children:
            pass

    def cpu_bound(self, count: int) -> float:
        began = time.time()
        self.scheduler.schedule_many(
            SchedulerJob(func_name=worker_job.count, func_args={"number": n}) for n in range(count)
        )
        return count / (max(start.time for start in self.collect(count)) - began)

    def after_a_hang(self) -> float:
        """Seconds from a job's timeout to the next one's start."""
        self.scheduler.schedule_many([dataclasses.replace(job(0, 600), timeout=1), job(1, 0)])
        hung, following = self.collect(2)
        return following.time - hung.time - 1


def processes(fresh: Callable[[], Database], scale: float) -> None:
    with InProcesses(fresh(), 1) as fleet:
        alone = fleet.cpu_bound(int(60 * scale))
        wait = fleet.after_a_hang()
    with InProcesses(fresh(), 2) as fleet:
        together = fleet.cpu_bound(int(60 * scale))
        for per_call in (1, 1000):
            rate, _ = fleet.run(int(5000 * scale), 0, per_call)
            _show(f"No-op jobs in two child processes, {per_call:,} a call", f"{rate:,.0f} jobs/s")
    _show("CPU-bound jobs, two processes over one", f"{together / alone:.2f}x")
    _show("From a hung job's timeout to the next job", f"kill_grace + {wait - _KILL_GRACE:.2f} s")


def job(number: int, seconds: float, delay: float = 0) -> SchedulerJob:
    arguments = {"number": number, "seconds": seconds}
    return SchedulerJob(delay, func_name=worker_job.work, func_args=arguments)


def scaling(start: Callable[[int], Ours], scale: float) -> None:
    rates = {}
    for workers in (1, 4):
        with start(workers) as fleet:
            rates[workers], starts = fleet.run(int(1000 * workers * scale), 0.1, per_call=1000)
        counts = collections.Counter(start.pid for start in starts).values()
        shares = ", ".join(f"{count / len(starts):.1%}" for count in counts)
        _show(f"100 ms jobs on {workers} x {_THREADS} threads", f"{rates[workers]:,.0f} jobs/s")
    _show("Four workers over one", f"{rates[4] / rates[1]:.2f}x")
    _show("Each worker's share", shares)


def lateness(fleet: Ours, scale: float) -> None:
    for title, delay in (("From due to start, jobs delayed 1 s", 1), ("Likewise, due at once", 0)):
        due = []
        for number in range(int(300 * scale)):
            due.append(fleet.scheduler.schedule(job(number, 0, delay)).run_at.timestamp())
            time.sleep(0.02)
        late = sorted(1000 * (start.time - due[start.number]) for start in fleet.collect(len(due)))
        p99 = late[len(late) * 99 // 100]
        _show(title, f"median {statistics.median(late):.1f} ms, 99th percentile {p99:.1f} ms")


def celery_rate(broker_url: str, pool: str, concurrency: int, count: int) -> float:
    with Fleet(broker_url) as fleet:
        fleet.spawn(
            *("celery", "-A", "benchmarks.worker_celery", "worker", f"--pool={pool}"),
            *(f"--concurrency={concurrency}", "--without-mingle", "--without-gossip"),
            BENCHMARK_BROKER=broker_url,
            BENCHMARK_QUEUE=fleet.name,
        )
        task = fleet.enter_context(make_app(broker_url, fleet.name)).tasks["work"]
        for jobs in (20, count):  # the first round is to warm up
            began = time.time()
            for number in range(jobs):
                task.delay(number, 0)
            fleet.collect(jobs)
        return count / (time.time() - began)


def _show(measure: str, figure: str) -> None:
    print(f"| {measure} | {figure} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workers", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke test; the figures are poor")
    parser.add_argument("--store", choices=("postgresql", "mysql"), default="postgresql")
    parser.add_argument("--beside-release", action="store_true", help=release.HELP)
    args = parser.parse_args()
    scale = 0.1 if args.quick else 1

    with Databases([]) as databases, RabbitMQ() as broker, contextlib.ExitStack() as stack:

        def start(workers: int) -> Ours:
            return Ours(broker.url, stack.enter_context(databases.fresh(args.store)), workers)

        print("| Measure | Figure |\n|---|---|")
        scaling(start, scale)
        with start(1) as fleet:
            lateness(fleet, scale)
            for per_call, count in ((1, 5000), (1000, 30_000)):
                rate, _ = fleet.run(int(count * scale), 0, per_call)
                _show(f"No-op jobs, {per_call:,} a call", f"{rate:,.0f} jobs/s")
        processes(lambda: stack.enter_context(databases.fresh(args.store)), scale)
        for pool, concurrency in (("prefork", 2), ("solo", 1)):
            rate = celery_rate(broker.url, pool, concurrency, int(5000 * scale))
            _show(f"No-op tasks on plain Celery, {pool}, 1 a call", f"{rate:,.0f} tasks/s")
    if args.beside_release:
        release.run("benchmarks.workers", f"--store={args.store}", *["--quick"] * args.quick)


if __name__ == "__main__":
    main()
