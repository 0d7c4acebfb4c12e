"""What jobs did, and the gates that hold them, in files that every process can reach."""

import json
import os
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

from tests.support.waiting import wait_until


class Journal:
    """An append-only log of events. Each has `kind`, `name`, `pid`, `time` and its own details."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self._path = self.directory / "journal"

    def record(self, kind, name, **details):
        event = {"kind": kind, "name": name, "pid": os.getpid(), "time": time.time(), **details}
        # One unbuffered append, so that lines never mix and a kill loses none.
        with self._path.open("ab", buffering=0) as file:
            file.write(f"{json.dumps(event)}\n".encode())

    def text(self):
        return self._path.read_text() if self._path.exists() else ""

    def events(self, kind, name=None):
        whole_lines = self.text().split("\n")[:-1]
        events = (SimpleNamespace(**json.loads(line)) for line in whole_lines)
        return [event for event in events if event.kind == kind and name in (None, event.name)]

    def counts(self, kind):
        """How many events of this kind there are for each name."""
        return dict(Counter(event.name for event in self.events(kind)))

    def runs(self, name, kind="start"):
        """The process and attempt of each start, or other event, of one job."""
        return [(event.pid, event.attempt) for event in self.events(kind, name)]

    def wait_for(self, kind, name=None, count=1):
        """Wait for the `count`th such event, and return it."""
        __tracebackhide__ = True
        awaited = f"{kind} number {count} of {name or 'any job'}"
        return wait_until(lambda: self.events(kind, name)[count - 1 :], message=awaited)[0]

    def open_gate(self, gate, pid=None):
        """Let jobs pass from now on: in every process, or in one."""
        self._gate(gate, pid).touch()

    def is_open(self, gate):
        return self._gate(gate, None).exists() or self._gate(gate, os.getpid()).exists()

    def _gate(self, gate, pid):
        return self.directory / f"gate-{gate}-{pid or 'all'}"
