"""The functions that the tests have Mistral schedule."""

import threading

from mistral import context
from mistral.scheduler.base import SchedulerJob
from osprofiler import profiler

seen = []
gate = threading.Event()


def job(function, after=0, key=None, serializers=None, **arguments):
    return SchedulerJob(after, None, f"{__name__}.{function.__name__}", arguments, serializers, key)


def note(value):
    seen.append(value)


def note_caller():
    trace = profiler.get()
    seen.append((context.ctx().user_id, trace and trace.get_base_id()))


def hold():
    seen.append("started")
    gate.wait(60)


class SetSerializer:
    def serialize(self, value):
        return sorted(value)

    def deserialize(self, data):
        return frozenset(data)
