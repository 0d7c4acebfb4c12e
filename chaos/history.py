"""What happened, as lines of JSON in a file for each process, which a kill cannot lose.

Every event has `kind`, `pid` and `time`. The kinds that the checker knows:

submit    job, due, tentative   About to be scheduled. If tentative, it must not run without an ack.
          typed, cargo          `cargo` describes its argument. See `values.describe`.
ack       job                   The scheduler has promised to run it.
start     job, attempt, cargo   `cargo` describes the argument that it got.
returned  job, attempt, value   `value` describes the result that it gave.
end       job, attempt
unfinished job, attempt, again  A workflow's run has ended, but not its job. `again` excuses that.
effect    job, attempt          A row that was committed with `complete(session)`.
record    job, attempt, result  In the store's history after the run. See `checker.result_of`.
          value                 Describes what `result()` gave for it.
left      job, state, error     Still in the store after the run.
fault     name, pids, began     It ended at `time`. `pids` are the processes whose jobs may repeat.
conflict  job, attempt          The run let a conflict escape, and so must be repeated.
gone      process               It has ended, and is being replaced.
promotion pids                  A standby is about to be promoted. `pids` are the running engines.
defect    what                  A process died unasked, or logged a traceback.
"""

from __future__ import annotations

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Event = dict[str, Any]

_file = _pid = -1


def now() -> float:
    """The machine's time, and so the store's, even in a process whose clock is skewed."""
    return time.clock_gettime(time.CLOCK_REALTIME)


def reserve(directory: Path, pid: int) -> None:
    """Raise FileExistsError if the id has had its turn. In a long run, the kernel reuses them."""
    (directory / f"{pid}.history").touch(exist_ok=False)


def begin(directory: Path, pid: int | None = None) -> None:
    """Send this process's events to a file in `directory`. `pid` is who they pass for."""
    global _file, _pid
    _pid = pid or os.getpid()
    path = directory / f"{_pid}.history"
    _file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)


def record(kind: str, **details: Any) -> None:
    event = {"kind": kind, "pid": _pid, "time": now(), **details}
    os.write(_file, f"{json.dumps(event)}\n".encode())


class Tally:
    """Counts one kind of event while the files grow."""

    def __init__(self, directory: Path, kind: str) -> None:
        self._directory = directory
        self._mark = json.dumps({"kind": kind})[:-1].encode()
        self._read: dict[Path, int] = defaultdict(int)
        self._count = 0

    def count(self) -> int:
        for path in self._directory.glob("*.history"):
            with path.open("rb") as file:
                file.seek(self._read[path])
                whole_lines = b"".join(file.read().rpartition(b"\n")[:2])
            self._read[path] += len(whole_lines)
            self._count += whole_lines.count(self._mark)
        return self._count


class Recent:
    """Reads only the events that are recorded after it is made."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._skipped = {
            path: path.read_bytes().rfind(b"\n") + 1 for path in directory.glob("*.history")
        }

    def read(self) -> History:
        lines = []
        for path in self._directory.glob("*.history"):
            with path.open("rb") as file:
                file.seek(self._skipped.get(path, 0))
                lines += file.read().split(b"\n")[:-1]
        return History(map(json.loads, lines))


class History:
    def __init__(self, events: Iterable[Event]) -> None:
        self._by_kind: dict[str, list[Event]] = defaultdict(list)
        for event in sorted(events, key=lambda event: event["time"]):
            self._by_kind[event["kind"]].append(event)

    @classmethod
    def read(cls, directory: Path) -> History:
        # A kill may tear a file's last line.
        files = (path.read_text().split("\n")[:-1] for path in directory.glob("*.history"))
        return cls(json.loads(line) for lines in files for line in lines)

    def events(self, kind: str) -> list[Event]:
        """In order of time."""
        return self._by_kind[kind]

    def by_job(self, kind: str) -> dict[str, list[Event]]:
        jobs: dict[str, list[Event]] = {}
        for event in self.events(kind):
            jobs.setdefault(event["job"], []).append(event)
        return jobs
