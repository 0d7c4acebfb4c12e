"""A demonstration on real processes, which checks everything that it claims."""

from __future__ import annotations

import functools
import signal
import tempfile
import time
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from mistral_sched.api import create_scheduler
from mistral_sched.cli.demo import jobs
from mistral_sched.cli.demo.cluster import ENGINE_TIMEOUT, HEARTBEAT_INTERVAL, Cluster
from mistral_sched.cli.output import CommandError
from mistral_sched.cli.parsing import Commands
from mistral_sched.cli.target import Target
from mistral_sched.job import SchedulerJob
from mistral_sched.scheduler import Scheduler

_DELAYS = [1 + step / 4 for step in range(8)]
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

say = functools.partial(print, flush=True)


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
    victim = cluster.engines[first.pid]
    say(f"   {victim} started the job, attempt {first.attempt}")

    cluster.kill(first.pid)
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
