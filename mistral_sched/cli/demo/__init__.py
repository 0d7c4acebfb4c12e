"""A demonstration on real processes, which checks everything that it claims."""

from __future__ import annotations

import functools
import os
import signal
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn, TypeVar

from mistral_sched.api import create_scheduler
from mistral_sched.cli.demo import jobs
from mistral_sched.cli.engine import READY
from mistral_sched.cli.output import CommandError
from mistral_sched.cli.parsing import Commands
from mistral_sched.cli.target import Target
from mistral_sched.job import SchedulerJob
from mistral_sched.scheduler import Scheduler

T = TypeVar("T")

HEARTBEAT_INTERVAL = 0.5
ENGINE_TIMEOUT = 3
_PATIENCE = 30
_CONFIG = f"""\
[database]
connection = sqlite:///jobs.db
[scheduler]
allowed_modules = {jobs.__name__}
heartbeat_interval = {HEARTBEAT_INTERVAL}
engine_timeout = {ENGINE_TIMEOUT}
"""
_DELAYS = [1 + step / 4 for step in range(8)]
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

say = functools.partial(print, flush=True)


class EngineProcess:
    def __init__(self, name: str, directory: Path) -> None:
        self.name = name
        self._log = directory / f"{name}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "mistral_sched", "engine", "--config-file", "demo.conf"],
                cwd=directory,
                # oslo.config's variables would send the engine to the user's real store.
                env={k: v for k, v in os.environ.items() if not k.startswith("OS_")},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def __str__(self) -> str:
        return f"engine {self.name} (pid {self.process.pid})"

    def ready(self) -> bool:
        return READY in self._log.read_text()

    def check(self) -> None:
        if (status := self.process.poll()) is not None:
            last_line = self._log.read_text().strip().rpartition("\n")[2]
            raise CommandError(f"{self} exited with status {status}: {last_line}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Cluster:
    """Engines on a SQLite file in `directory`. `cleanup` kills those that are left."""

    def __init__(self, directory: Path, cleanup: ExitStack) -> None:
        self.directory = directory
        self.engines: dict[int, EngineProcess] = {}
        self._cleanup = cleanup
        (directory / "demo.conf").write_text(_CONFIG)

    def start(self, name: str) -> None:
        engine = EngineProcess(name, self.directory)
        self._cleanup.callback(engine.kill)
        self.engines[engine.process.pid] = engine

    def wait_for(self, what: str, look: Callable[[], T]) -> T:
        """Return what `look` finds, once it finds something."""
        deadline = time.monotonic() + _PATIENCE
        while not (found := look()):
            for engine in self.engines.values():
                engine.check()
            if time.monotonic() > deadline:
                raise CommandError(f"the demo waited {_PATIENCE} s in vain for {what}")
            time.sleep(0.02)
        return found


def register(commands: Commands) -> None:
    commands.add("demo", run)


def run(_args: Namespace, _target: Target) -> None:
    """Watch jobs run on time and survive a killed engine, always on a temporary SQLite file."""
    began = time.monotonic()
    for number in _ENDING_SIGNALS:
        signal.signal(number, _interrupt)
    with ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="sched-demo-")))
        client = create_scheduler(f"sqlite:///{directory / 'jobs.db'}")
        cleanup.callback(client.stop)
        cluster = Cluster(directory, cleanup)
        _start_engines(cluster)
        _run_on_time(cluster, client)
        _survive_a_kill(cluster, client)
    say(
        f"\nEvery job finished, and none started early. That took {time.monotonic() - began:.1f} s."
    )


def _interrupt(*_: object) -> NoReturn:
    for number in _ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # a second Ctrl-C must not cut the cleanup short
    raise KeyboardInterrupt


def _start_engines(cluster: Cluster) -> None:
    say("1. Two engines share a temporary SQLite file.")
    say(
        f"   To keep this short, heartbeat_interval is {HEARTBEAT_INTERVAL} s "
        f"and engine_timeout is {ENGINE_TIMEOUT} s."
    )
    for name in "AB":
        cluster.start(name)
    for engine in cluster.engines.values():
        cluster.wait_for(f"{engine} to start", engine.ready)
        say(f"   {engine} is ready")


def _run_on_time(cluster: Cluster, client: Scheduler) -> None:
    say(f"\n2. {len(_DELAYS)} jobs are scheduled. Each notes when it starts.")
    stored = client.schedule_many(SchedulerJob(delay, func_name=jobs.tick) for delay in _DELAYS)
    for delay, job in zip(_DELAYS, stored, strict=True):
        report = _await_report(cluster, "tick", job.id)
        lateness = report.at - job.run_at.timestamp()
        engine = cluster.engines[report.pid]
        say(f"   due after {delay:.2f} s: {lateness * 1000:5.1f} ms late, on {engine}")
        if lateness < -1e-6:  # a datetime is rounded to the microsecond
            raise CommandError(f"job {job.id} started early")
    cluster.wait_for("the jobs to be recorded", lambda: not client.has_scheduled_jobs())
    if len(jobs.read_reports(cluster.directory, "tick")) != len(stored):
        raise CommandError("a job ran twice")


def _survive_a_kill(cluster: Cluster, client: Scheduler) -> None:
    say("\n3. An engine dies in the middle of a long job.")
    job = client.schedule(SchedulerJob(func_name=jobs.long_job))
    first = _await_report(cluster, "started", job.id)
    victim = cluster.engines.pop(first.pid)
    say(f"   {victim} started the job, attempt {first.attempt}")

    victim.kill()
    killed_at = time.time()
    say(f"   {victim} was killed with SIGKILL")

    second = _await_report(cluster, "started", job.id)
    survivor = cluster.engines[second.pid]
    say(f"   {survivor} adopted it {second.at - killed_at:.1f} s later, attempt {second.attempt}")

    (cluster.directory / jobs.GATE).touch()
    _await_report(cluster, "finished", job.id)
    cluster.wait_for("the job to be recorded", lambda: client.get(job.id) is None)
    say(f"   {survivor} finished it")


def _await_report(cluster: Cluster, event: str, job_id: str) -> jobs.Report:
    """The first such report from an engine that is alive."""

    def look() -> list[jobs.Report]:
        reports = jobs.read_reports(cluster.directory, event)
        return [r for r in reports if r.job_id == job_id and r.pid in cluster.engines]

    return cluster.wait_for(f"job {job_id} to report {event!r}", look)[0]
