"""How long it takes to check a full store before a deploy."""

from __future__ import annotations

import json
import subprocess
import sys
import time

from benchmarks.checks import BenchmarkError
from benchmarks.contenders.base import Kind, Load
from benchmarks.growth import Costs
from benchmarks.trial import Trial

_WEEK = 7 * 86400
_TENTHS: tuple[Kind, ...] = ("nested model", "untyped", *(("typed",) * 8))


def check_jobs(trial: Trial) -> Costs:
    """The whole command is timed, as a user runs it. On etcd there are a tenth as many jobs."""
    client = trial.start_client()
    tenth = 100 if trial.quick else 10_000 if trial.db.url.startswith("etcd") else 100_000
    for kind in _TENTHS:
        load = Load(count=tenth, per_call=1000, delay=(_WEEK, 2 * _WEEK), kind=kind)
        trial.produce(load, [client])
    trial.db.settle()

    command = ["mistral_sched", "check", "--jobs", "--json", "--connection", trial.db.url]
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", *command], capture_output=True, check=False)
    took = time.perf_counter() - began

    said = json.loads(done.stdout)["checks"][-1]["detail"]
    if f"can run {10 * tenth:,} jobs" not in said:
        raise BenchmarkError(f"the check said: {said}")
    return {"jobs": 10 * tenth, "seconds": took}
