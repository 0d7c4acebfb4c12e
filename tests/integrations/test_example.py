"""The example service, with workers that oslo.service forks."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import sqlalchemy as sa

from mistral_sched import create_scheduler
from tests.support.servers import connect
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.eventlet]

EXAMPLES = Path(__file__).parents[2] / "examples"
GREEN_ENGINE = """
import eventlet
eventlet.monkey_patch()
import sys, engine
engine.backend.init_backend(engine.backend.BackendType.EVENTLET)
sys.exit(engine.main())
"""


def command(*arguments):
    """Under `tox -e eventlet`, the service runs on oslo.service's eventlet backend."""
    green = "eventlet" in sys.modules and sys.modules["eventlet"].patcher.is_monkey_patched(
        "thread"
    )
    program = ["-c", GREEN_ENGINE] if green else [EXAMPLES / "engine.py"]
    return [sys.executable, *program, f"--config-file={EXAMPLES / 'engine.conf'}", *arguments]


@pytest.mark.stores("sqlite", "postgresql")
def test_the_example_under_the_default_scheduler(url, tmp_path):
    check_that_a_reservation_expires(url, "default", tmp_path)


@pytest.mark.stores("mysql")
def test_the_example_under_the_legacy_scheduler(url, tmp_path):
    check_that_a_reservation_expires(url, "legacy", tmp_path)


def check_that_a_reservation_expires(url, scheduler_type, tmp_path):
    settings = {"OS_DATABASE__CONNECTION": url, "OS_DEFAULT__SCHEDULER_TYPE": scheduler_type}
    if url.startswith("postgresql"):
        settings["OS_DATABASE__CONNECTION"] = url.replace("://", "+psycopg2://")
    options = {"env": {**os.environ, **settings, "PYTHONPATH": str(EXAMPLES)}, "cwd": tmp_path}

    def reserve():
        arguments = command("reserve", "room", "--seconds=0.1")
        return subprocess.run(arguments, capture_output=True, text=True, **options)

    first, second = reserve(), reserve()
    assert first.returncode == 0, first.stderr
    assert "room is taken" in second.stderr
    client = create_scheduler(url)
    [job] = client.list_jobs()  # the second was rolled back with its row

    log = tmp_path / "log"
    with log.open("w") as file:
        service = subprocess.Popen(command("serve"), stderr=file, start_new_session=True, **options)
    try:
        with connect(url) as database:

            def column(sql):
                return database.scalars(sa.text(sql)).all()

            engines = "SELECT id FROM scheduler_nodes"
            expected = 2 if scheduler_type == "default" else 0
            wait_until(lambda: "Expired room" in log.read_text(), 60, log.read_text)
            wait_until(lambda: len(column(engines)) == expected, 60, log.read_text)
            service.terminate()
            service.wait(60)
            assert column(engines) == [], log.read_text()
            assert column("SELECT state FROM reservations") == ["expired"]
    finally:
        if service.poll() is None:
            os.killpg(service.pid, signal.SIGKILL)

    request_id = re.search(r"(req-[\w-]+).*Reserved room", first.stderr)[1]
    assert re.findall(r"(req-[\w-]+).*Expired room", log.read_text()) == [request_id]
    assert "Traceback" not in log.read_text()
    assert client.get(job.id) is None
    client.stop()
