"""Runs `mistral-sched` in processes of its own."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from mistral_sched.cli import main
from tests.support.engines import PROCESSES

APP = """
import pathlib, time

def write(text):
    pathlib.Path("written").write_text(text)

def fail_until_fixed():
    if not pathlib.Path("fixed").exists():
        raise ValueError("bad \\x1b[2J news")

def block():
    write("started")
    while not pathlib.Path("gate").exists():
        time.sleep(0.01)
"""


class Shell:
    """Runs the command in a directory that holds a job module."""

    def __init__(self, directory):
        self.directory = directory
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("OS_")}
        self.processes = []
        (directory / "app.py").write_text(APP)

    def spawn(self, *args, **options):
        """Start the installed script."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        command = [os.path.join(os.path.dirname(sys.executable), "mistral-sched"), *args]
        process = subprocess.Popen(command, cwd=self.directory, env=self.env, text=True, **options)
        self.processes.append(process)
        return process

    def run(self, *args):
        """Return the status, the output and the complaints. A fork saves a second of imports."""
        with tempfile.TemporaryDirectory() as scratch:
            outputs = [Path(scratch, name) for name in ("out", "err")]
            process = PROCESSES.Process(target=_run, args=(args, self.directory, self.env, outputs))
            process.start()
            try:
                process.join()
            finally:
                process.kill()
            return process.exitcode, *(path.read_text() for path in outputs)

    def ok(self, *args):
        status, out, err = self.run(*args)
        assert status == 0, err
        return out.strip()

    def fails(self, *args):
        status, _, err = self.run(*args)
        assert status in (1, 2)
        assert len(err.splitlines()) == 1, err
        assert "unexpected" not in err
        return err

    def engine(self):
        self.env["OS_SCHEDULER__HEARTBEAT_INTERVAL"] = "0.2"
        process = self.spawn("engine")
        read_until(process.stderr, "Engine ready")
        return process


def read_until(stream, text):
    assert any(text in line for line in stream), f"the process ended without saying {text!r}"


def _run(args, directory, env, outputs):
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate(outputs, 1):
        with path.open("wb") as file:
            os.dup2(file.fileno(), number)
    sys.exit(main(args))
