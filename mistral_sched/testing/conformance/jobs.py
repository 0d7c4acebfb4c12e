"""The functions that the tests schedule. They report to `journal`."""

import contextlib
import contextvars
import threading
import time
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from uuid import UUID

from mistral_sched import GiveUp, RetryAfter, SchedulerJob, current_job
from mistral_sched.testing.waiting import wait_until

PATIENCE = 30


class Journal:
    def __init__(self):
        self.values = []
        self.gate = threading.Event()
        """Jobs that wait or fail do so until this is set."""
        self.action = None
        """What `act` calls: it lets a test write a job's body in place."""


journal = Journal()


def note(value=None):
    journal.values.append(value)


def act():
    journal.action()


def note_time(label):
    note((label, time.monotonic(), time.time()))


def hold():
    note(current_job().id)
    assert journal.gate.wait(2 * PATIENCE)


def hold_until_told():
    job = current_job()
    note(job.id)
    wait_until(lambda: job.should_stop or journal.gate.is_set(), 2 * PATIENCE)
    note("told to stop" if job.should_stop else "finished")


def fail(message="out of luck"):
    note(current_job().attempt)
    if not journal.gate.is_set():
        raise RuntimeError(message)


def echo(value=None):
    return value


def return_a_lock():
    note("ran")
    return threading.Lock()


def report_progress():
    for done in range(1001):
        current_job().progress({"done": done})
    hold()


def postpone(seconds, times):
    """Return the attempt that no longer does."""
    note(attempt := current_job().attempt)
    if attempt <= times:
        raise RetryAfter(seconds)
    return attempt


def give_up():
    note(current_job().attempt)
    raise GiveUp("410 Gone")


@dataclass
class Invoice:
    order: UUID
    total: Decimal


def bill(order: UUID, *amounts: Decimal) -> Invoice:
    return Invoice(order, sum(amounts))


def noted(value):
    note(value)
    return value


def order_flow(order: UUID, parts: int) -> list[Invoice]:
    job = current_job()
    job.step("first", noted, "first")
    invoice = job.step("bill", bill, order, Decimal(1))
    job.sleep("pause", 0.01)
    extra = job.receive("extra", Decimal)
    return job.gather("parts", [SchedulerJob.call(bill, order, invoice.total, extra)] * parts)


async def async_order_flow(order: UUID, parts: int) -> list[Invoice]:
    job = current_job()
    await job.astep("first", noted, "first")
    invoice = await job.astep("bill", bill, order, Decimal(1))
    await job.asleep("pause", 0.01)
    extra = await job.areceive("extra", Decimal)
    jobs = [SchedulerJob.call(bill, order, invoice.total, extra)] * parts
    return await job.agather("parts", jobs)


def step_on():
    """It ends only once the gate is open."""
    job, number = current_job(), 0
    while not job.step(str(number), _note_and_look, number):
        number += 1


def _note_and_look(number):
    note(number)
    return journal.gate.wait(0.01)


def fail_after_each_step():
    job = current_job()
    for number in range(3):
        job.step(str(number), _fail_once, number)


def _fail_once(number):
    note(number)
    if journal.values.count(number) == 1:
        raise RuntimeError("out of luck")


class Greeter:
    def greet(self, name):
        note(("greeted", name))


def greeter():
    note("made a greeter")
    return Greeter()


class DateSerializer:
    def serialize(self, value):
        return value.isoformat()

    def deserialize(self, data):
        return date.fromisoformat(data)


request = contextvars.ContextVar("request", default=None)


class RequestContext:
    def save(self):
        return request.get()

    @contextlib.contextmanager
    def restore(self, saved):
        token = request.set(saved)
        try:
            yield
        finally:
            request.reset(token)


def note_request():
    note(request.get())


def path(target):
    return f"{target.__module__}.{target.__qualname__}"


DATE_SERIALIZER = path(DateSerializer)
