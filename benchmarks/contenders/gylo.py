"""gylo, with producers on asyncpg and uvloop. Its worker is a Rust program with a Python child."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import asyncpg
import gylo

from benchmarks import job
from benchmarks.contenders.base import MAX_PRODUCERS, Arguments, Asynchronous, Load

_PROGRAM = Path(sys.executable).with_name("gylo")
_TUNED = ("--processes=1", "--batch=1000", "--concurrency=2000")
_REPORT_TO = "BENCHMARK_STARTS"
_REPORT_EVERY = 0.01

app = gylo.Gylo()
work = app.task(name="work")(job.work_async)


class Gylo(Asynchronous):
    def install(self) -> None:
        migrate = [_PROGRAM, "migrate", f"--database-url={self.url}"]
        subprocess.run(migrate, check=True, capture_output=True)

    def start(self) -> None:
        self._connections = [self.run(asyncpg.connect(self.url)) for _ in range(MAX_PRODUCERS)]
        if self.options.get("client"):
            return
        reader, writer = os.pipe()
        subprocess.Popen(
            [_PROGRAM, "worker", f"--app={__name__}:app", f"--database-url={self.url}", *_TUNED],
            env=os.environ
            | {"PYTHONPATH": os.getcwd(), _REPORT_TO: f"/proc/{os.getpid()}/fd/{writer}"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        threading.Thread(target=_collect, args=[os.fdopen(reader, "rb")], daemon=True).start()

    async def schedule(
        self, producer: int, jobs: Sequence[Arguments], delay: float, **options: Any
    ) -> None:
        task = work.options(delay=delay or None, **options)
        if len(jobs) == 1:
            await task.enqueue(self._connections[producer], **jobs[0])
        else:
            await task.enqueue_many(self._connections[producer], [((), each) for each in jobs])

    async def schedule_session(
        self, producer: int, jobs: Sequence[Arguments], delay: float, load: Load
    ) -> None:
        async with self._connections[producer].transaction():
            await self.schedule(producer, jobs, delay)

    async def schedule_skip(
        self, producer: int, jobs: Sequence[Arguments], delay: float, load: Load
    ) -> None:
        await self.schedule(producer, jobs, delay, unique=True)  # by its arguments, which differ


def _collect(pipe: BinaryIO) -> None:
    while True:
        job.starts += pickle.load(pipe)


def _report(path: str) -> None:
    """In the worker's child: pass the jobs' starts to the contender's process."""
    sent = 0
    with open(path, "wb") as pipe:
        while True:
            time.sleep(_REPORT_EVERY)
            if new := job.starts[sent:]:
                pickle.dump(new, pipe)
                pipe.flush()
                sent += len(new)


if _REPORT_TO in os.environ:
    threading.Thread(target=_report, args=[os.environ[_REPORT_TO]], daemon=True).start()
