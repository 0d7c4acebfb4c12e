"""A released commit, installed from git, and run in processes of its own."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

COMMIT = "a35340c051b1f9cc4918b2383abf08c5e107fd20"
COMMIT_0002 = "fa90938550a26dbacba8f7d7e18aa504a1768369"
ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".tox" / "released"
PATIENCE = 60


class Release:
    """It uses our dependencies, and its own `mistral_sched`, `tests` and `benchmarks`."""

    def __init__(self, directory, commit=COMMIT):
        self._site = install(commit)
        self._options = {"cwd": directory, "env": {**os.environ, "PYTHONPATH": str(self._site)}}
        self._directory = directory
        self._processes = []

    def run(self, *args):
        """Run Python to its end."""
        command = [sys.executable, *map(str, args)]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=PATIENCE, **self._options
        )

    def output(self, *args):
        done = self.run(*args)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, *args):
        with (self._directory / f"released-{len(self._processes)}.log").open("wb") as log:
            command = [sys.executable, *map(str, args)]
            self._processes.append(
                subprocess.Popen(command, stdout=log, stderr=log, **self._options)
            )
        return self._processes[-1]

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
        for log in sorted(self._directory.glob("released-*.log")):
            print(f"--- {log.name}\n{log.read_text()[-5000:]}")  # pytest shows it on a failure


def install(commit=COMMIT):
    site = CACHE / commit
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # against pytest's other workers
        if not site.exists():
            _build(CACHE / "build", commit).rename(site)
            shutil.rmtree(CACHE / "build")
    return site


def git(*arguments):
    """What a git command prints. The test is skipped if the history is not there."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(["git", *arguments], cwd=ROOT)
    reason = f"NOT TESTED: git {' '.join(arguments)} has failed; fetch the whole history"
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    return pytest.skip(reason)


def _build(directory, commit):
    archive = git("archive", commit)
    shutil.rmtree(directory, ignore_errors=True)
    source, site = directory / "source", directory / "site"
    source.mkdir(parents=True)
    subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*install, "--target", site, source], check=True)
    for folder in ("tests", "benchmarks"):
        (source / folder).rename(site / folder)
    return site
