"""Job functions that report to a journal."""

import contextlib
import os
import signal
import threading
import time

from mistral_sched import current_job
from tests.support.journal import Journal

EVERY_GATE = "every"
"""Opening this gate frees all held jobs."""


@contextlib.contextmanager
def reported(directory, name, gate=None, *, obedient=False):
    """Wrap a job's body: record "start", wait at the gate, and record "end" unless it raises.

    An obedient job also passes the gate on `should_stop`, and records "told to stop".
    """
    journal, job = Journal(directory), current_job()
    details = {"attempt": job.attempt, "thread": threading.get_native_id()}
    journal.record("start", name, **details)
    while gate and not (journal.is_open(gate) or journal.is_open(EVERY_GATE)):
        if obedient and job.should_stop:
            journal.record("told to stop", name, **details)
            break
        time.sleep(0.02)
    yield journal
    journal.record("end", name, **details)


def work(seconds=0, **reporting):
    with reported(**reporting):
        time.sleep(seconds)


def crash(**reporting):
    with reported(**reporting):
        die()


def die():
    os.kill(os.getpid(), signal.SIGKILL)
