"""The demo's jobs. They run on its engines, and report through files in the working directory."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from mistral_sched.engine.current import current_job

GATE = "gate"
_REPORTS = "reports.jsonl"


class Report(NamedTuple):
    event: str
    at: float
    job_id: str
    attempt: int
    pid: int


def tick() -> None:
    _report("tick")


def long_job() -> None:
    """Go on until the demo opens the gate, so that the kill cannot come too late."""
    _report("started")
    while not Path(GATE).exists():
        time.sleep(0.05)
    _report("finished")


def read_reports(directory: Path, event: str) -> list[Report]:
    path = directory / _REPORTS
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    reports = [Report(*json.loads(line)) for line in whole_lines]
    return [report for report in reports if report.event == event]


def _report(event: str) -> None:
    now, job = time.time(), current_job()
    with open(_REPORTS, "a") as file:
        file.write(json.dumps(Report(event, now, job.id, job.attempt, os.getpid())) + "\n")
