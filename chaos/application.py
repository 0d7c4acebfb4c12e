"""The application's own connections, on which jobs are scheduled and completed."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from typing import Any

import sqlalchemy as sa

from tests.support.servers import host_engine

DEADLINE = 4


def application_engine(url: str) -> sa.Engine:
    if "host" not in sa.make_url(url).query:
        return host_engine(url, idle_in_transaction=3)
    # A frozen primary never answers again, and the scheduler does not time its host's calls.
    engine = host_engine(f"{url}&connect_timeout=2", idle_in_transaction=3)
    sa.event.listen(engine, "checkout", _set_deadline)
    sa.event.listen(engine, "checkin", _clear_deadline)
    return engine


def _set_deadline(connection: Any, record: Any, _proxy: Any) -> None:
    sock = socket.socket(fileno=os.dup(connection.fileno()))
    timer = threading.Timer(DEADLINE, _hang_up, [sock])
    record.record_info["deadline"] = timer, sock
    timer.start()


def _clear_deadline(_connection: Any, record: Any) -> None:
    if deadline := record.record_info.pop("deadline", None):
        timer, sock = deadline
        timer.cancel()
        timer.join()
        sock.close()


def _hang_up(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
