"""Options and questions that several of these tests share."""

import time

import pytest

from mistral_sched.coordination.session_locks import GRACE
from tests.support.engines import NEVER, NO_RESCUE
from tests.support.servers import connect

NO_HEARTBEATS = NO_RESCUE | {"heartbeat_interval": NEVER / 2}
"""Only locks and notifications bring news."""

on_servers = pytest.mark.stores("postgresql", "mysql")


def members(url):
    """The ids of the registered engines, oldest first."""
    return column(url, "SELECT id FROM scheduler_nodes ORDER BY started_at")


def column(url, query):
    with connect(url) as connection:
        return connection.exec_driver_sql(query).scalars().all()


def outlast_the_grace():
    """Give a wrong verdict on a lock the time to be reached. Nothing signals that none was."""
    time.sleep(GRACE + 1)
