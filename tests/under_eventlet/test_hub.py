"""Whatever waits for the database lets other green threads run.

Each wait here ends only if the test's own green thread gets to run meanwhile.
"""

import subprocess
import sys

import eventlet
import pytest
import sqlalchemy as sa

from mistral_sched import SchedulerJob, create_scheduler
from tests.support.servers import connect
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgresql", "mysql")

NEVER = 3600
NO_RESCUE = {"fixed_delay": NEVER, "captured_job_timeout": NEVER, "engine_timeout": NEVER}
LOCK = {
    "postgresql": ("BEGIN; LOCK TABLE scheduled_jobs", "COMMIT"),
    "mysql": ("LOCK TABLES scheduled_jobs WRITE", "UNLOCK TABLES"),
}
ACTIVE = {
    "postgresql": "SELECT query FROM pg_stat_activity "
    "WHERE datname = current_database() AND wait_event_type = 'Lock'",
    "mysql": "SELECT info FROM information_schema.processlist "
    "WHERE db = DATABASE() AND state LIKE '%lock'",
}
PEER = """
import sys, mistral_sched
with mistral_sched.create_scheduler(sys.argv[1], engine_timeout=3600) as peer:
    print(peer.schedule(mistral_sched.SchedulerJob(func_name="builtins.input")).id, flush=True)
    __import__("time").sleep(120)
"""


def is_waiting(url, store_name, words):
    with connect(url) as database:
        return any(words in sql.lower() for sql in database.scalars(sa.text(ACTIVE[store_name])))


@pytest.fixture
def engine(url):
    with create_scheduler(url, **NO_RESCUE, heartbeat_interval=0.2, store_timeout=60) as engine:
        yield engine


def test_a_slow_query(engine, url, store_name):
    assert eventlet.patcher.is_monkey_patched("thread")
    lock, unlock = LOCK[store_name]
    with connect(url) as blocker:
        blocker.exec_driver_sql(lock)
        scheduling = eventlet.spawn(engine.schedule, SchedulerJob(func_name="builtins.dict"))
        wait_until(lambda: is_waiting(url, store_name, "insert into"))
        blocker.exec_driver_sql(unlock)
    engine.wait(scheduling.wait().id, 30)


def test_the_wait_on_a_peers_session_lock(url, store_name):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    peer = subprocess.Popen([sys.executable, "-c", PEER, url], **pipes)
    try:
        job_id = peer.stdout.readline().strip()
        with create_scheduler(url, **NO_RESCUE, heartbeat_interval=0.2) as engine:
            wait_until(lambda: is_waiting(url, store_name, "_lock"))
            peer.kill()
            # Only the lock can tell of the death. Here the job fails at once, with no input.
            wait_until(lambda: engine.get(job_id).state == "failed")
    finally:
        peer.kill()
        peer.wait()


@pytest.mark.stores("postgresql")
def test_the_wait_for_a_notification(url):
    options = {**NO_RESCUE, "engine_timeout": 2 * NEVER, "heartbeat_interval": NEVER}
    with create_scheduler(url, **options):
        client = create_scheduler(url)
        for _ in range(3):  # the engine's first poll can explain only one
            client.wait(client.schedule(SchedulerJob(func_name="builtins.dict")).id, 30)
        client.stop()
