"""A process that a job forks ends on SIGTERM, whatever handlers the engine's process has."""

import os
import signal
import subprocess
import sys
import time

import pytest

from mistral_sched import SchedulerJob, create_scheduler
from tests.support.engines import PATIENCE


def signal_forks():
    """Signal each fork at once, before it can have run its fork hooks."""
    codes = []
    for _ in range(5):
        if not (pid := os.fork()):
            time.sleep(2)
            os._exit(0)
        os.kill(pid, signal.SIGTERM)
        codes.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    assert codes == [-signal.SIGTERM] * 5


JOB = SchedulerJob(func_name=signal_forks)


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["local", "process"])
def test_under_the_command(tmp_path, executor):
    url = f"sqlite:///{tmp_path}/jobs.db"
    config = tmp_path / "engine.conf"
    config.write_text(f"[scheduler]\nexecutor = {executor}\nallowed_modules = tests\n")
    command = [sys.executable, "-m", "mistral_sched", "engine", "--connection", url]
    client = create_scheduler(url)
    with subprocess.Popen([*command, "--config-file", config]) as engine:
        try:
            client.wait(client.schedule(JOB).id, PATIENCE)
        finally:
            engine.terminate()
            client.stop()
    assert engine.returncode == 0


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_under_a_host_with_a_handler_and_a_wake_up_fd(tmp_path):
    read, write = os.pipe()
    os.set_blocking(write, False)
    handler, fd = signal.signal(signal.SIGTERM, lambda *_: None), signal.set_wakeup_fd(write)
    try:
        with create_scheduler(f"sqlite:///{tmp_path}/jobs.db") as scheduler:
            scheduler.wait(scheduler.schedule(JOB).id, PATIENCE)
    finally:
        signal.signal(signal.SIGTERM, handler)
        signal.set_wakeup_fd(fd)
        os.close(write)
    with open(read, "rb") as wake_ups:
        assert wake_ups.read() == b""
