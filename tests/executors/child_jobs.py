"""Jobs and hooks for child processes. It imports little, so that they start quickly."""

import asyncio
import contextlib
import contextvars
import ctypes
import logging
import os
import subprocess
import sys

from mistral_sched import SchedulerJob, current_job
from tests.support.jobs import reported, work

request = contextvars.ContextVar("request", default=None)
_kept = []


class RequestContext:
    def save(self):
        return request.get()

    @contextlib.contextmanager
    def restore(self, saved):
        request.set(saved)
        yield


def hang(**reporting):
    """Start two processes, one of them in a session of its own, and hold the interpreter lock."""
    with reported(**reporting) as journal:
        command = [sys.executable, "-c", "import time; time.sleep(600)"]
        pids = [subprocess.Popen(command, start_new_session=own).pid for own in (False, True)]
        journal.record("hanging", reporting["name"], pids=[os.getpid(), *pids])
        ctypes.PyDLL(None).sleep(600)


def die(how, **reporting):
    with reported(**reporting):
        if how == "segfault":
            ctypes.string_at(0)
        os._exit(3)


def grow(**reporting):
    with reported(**reporting):
        _kept.append(b"x" * 200_000_000)


async def sleep(**reporting):
    with reported(**reporting) as journal:
        try:
            await asyncio.sleep(600)
        finally:
            journal.record("cancelled", reporting["name"])


def complain():
    logging.getLogger("app").info("order %s is %s", 7, "late", extra={"lock": object()})
    logging.getLogger("app").debug("too fine")
    logging.getLogger("picky").error("its filter raises %s", "on this")
    raise KeyError("no such order")


def ship(url, commit=True, **reporting):
    import sqlalchemy as sa

    with reported(**reporting) as journal:
        job = current_job()
        journal.record("request", reporting["name"], value=request.get())
        _kept.append(connection := sa.create_engine(url).connect())
        connection.exec_driver_sql(f"INSERT INTO effects VALUES ({job.attempt})")
        successor = SchedulerJob(func_name=work, func_args=reporting | {"name": "successor"})
        job.scheduler.schedule(successor, session=connection)
        job.complete(connection)
        if commit:
            connection.commit()


def trace(follow, **reporting):
    from opentelemetry.trace import get_current_span

    with reported(**reporting) as journal:
        span = get_current_span().get_span_context()
        journal.record("span", reporting["name"], trace=span.trace_id, span=span.span_id)
        if follow:
            arguments = reporting | {"name": "successor", "follow": False}
            current_job().scheduler.schedule(SchedulerJob(func_name=trace, func_args=arguments))
