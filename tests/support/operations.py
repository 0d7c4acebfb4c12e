"""Fixtures for commands and inspection: engines that are turned by hand, on a manual clock."""

import os

import pytest

from mistral_sched import SchedulerJob
from mistral_sched.cli import main
from tests.support import plain_jobs as jobs
from tests.support.manual import ManualClock, ManualEngine, manual_client


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def client(url, clock):
    client = manual_client(url, clock)
    yield client
    client.stop()


@pytest.fixture
def start_engine(url, clock):
    engines = []

    def start(name="alpha", **options):
        engines.append(ManualEngine(url, clock, node_name=name, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.crash()


@pytest.fixture
def fail_a_job(start_engine):
    def fail(message="It broke", **options):
        engine = start_engine("short-lived")
        job = SchedulerJob(func_name=jobs.fail, func_args={"message": message}, **options)
        stored = engine.scheduler.schedule(job)
        engine.turn()
        engine.stop()
        return stored

    return fail


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, and returns its status, its output and its complaints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that the command's change to the path is undone
    for name in [name for name in os.environ if name.startswith("OS_")]:
        monkeypatch.delenv(name)

    def run(*args):
        capsys.readouterr()
        try:
            status = main(args)
        except SystemExit as error:
            status = error.code
        return status, *capsys.readouterr()

    return run
