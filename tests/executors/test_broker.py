"""The manual's executor, in a package of its own."""

import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "how-to" / "write-a-backend.md"
PLUG_IN = PAGE.read_text().partition("# spool.py\n")[2].partition("```")[0]
SCRIPT = """
from mistral_sched import SchedulerJob, create_scheduler, current_job

def report():
    print("on the worker:", current_job().scheduler is worker)

worker = create_scheduler(executor="spool", role="worker")
with worker, create_scheduler(executor="spool") as engine:
    engine.wait(engine.schedule(SchedulerJob(func_name=report)).id, timeout=60)
"""


def test_an_executor_from_another_package_loads_by_name(tmp_path):
    (tmp_path / "spool.py").write_text(PLUG_IN)
    info = tmp_path / "spool-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: spool\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[mistral_sched.executors]\nspool = spool:SpoolDriver\n")
    (tmp_path / "script.py").write_text(SCRIPT)

    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True)

    assert done.stdout == b"on the worker: True\n", done.stderr.decode()
