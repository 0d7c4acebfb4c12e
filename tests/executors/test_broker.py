"""An executor in a package of its own, with a directory as its broker."""

import subprocess
import sys

PLUG_IN = """
from pathlib import Path

from mistral_sched.executors.remote import Outlet, RemoteDriver
from mistral_sched.loop import Loop


class Spool(Outlet, Loop):
    def __init__(self, queue, intake=None):
        super().__init__()
        self.directory, self.intake = Path(queue), intake
        self.directory.mkdir(exist_ok=True)

    def send(self, ids):
        for job_id in ids:
            (self.directory / job_id).touch()

    def depth(self):
        return len(list(self.directory.iterdir()))

    def close(self):
        pass

    def run_once(self):
        files = sorted(self.directory.iterdir())[: self.intake.queue.room()]
        self.intake.take([file.name for file in files])
        for file in files:
            file.unlink(missing_ok=True)
        return 0.01


class SpoolDriver(RemoteDriver):
    def outlet(self, queue):
        return Spool(queue)

    def consumer(self, intake):
        return Spool(intake.queue.name, intake)
"""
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
