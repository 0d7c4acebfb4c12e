import asyncio
import contextlib
import os
import threading

from asgiref.sync import sync_to_async
from django.db import DatabaseError, connection, transaction

from lab.models import Note
from mistral_sched import Limit, Retry, SchedulerJob, current_job, job_defaults
from mistral_sched.integrations.django import async_scheduler, scheduler
from shop.tasks import task

entered, gate = threading.Event(), threading.Event()


class Refused(Exception):
    pass


# Tasks.


@task
def echo(*args, **kwargs):
    return args, kwargs


@task
def note(text):
    return Note.objects.create(text=text).id


@task
async def anote(text):
    return (await Note.objects.acreate(text=text)).id


@task(takes_context=True, queue_name="mail", priority=-100)
def introspect(context, value):
    result = context.task_result
    return context.attempt, result.status, result.args, result.task.priority, value


@task
def refuse():
    raise Refused("no")


@task
def divide():
    return 1 / 0


@task
def unserializable():
    return object()


@task
def huge():
    return "x" * 10_000_000


@job_defaults(retry=Retry(attempts=3, delay=0.01))
@task(takes_context=True)
def flaky(context, failures):
    if context.attempt <= failures:
        raise Refused(context.attempt)
    return len(context.task_result.errors)


@task
@job_defaults(timeout=0.05)
def overrun():
    gate.wait()


@task
@job_defaults(limit=Limit("api", rate=1, per=60))
def limited():
    pass


@task
def held():
    entered.set()
    gate.wait()


@task
def pid():
    Note.objects.create(text="from a child")
    with transaction.atomic():
        note.enqueue("from its task")
        current_job().scheduler.schedule(SchedulerJob.call(write, "from its job"))
        current_job().complete(connection, os.getpid())


@task
def completes(then_raises):
    with transaction.atomic():
        current_job().complete(connection, "stored")
    if then_raises:
        raise Refused
    return "dropped"


# Plain jobs.


def write(text: str):
    Note.objects.create(text=text)


def session_id():
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT pg_backend_pid()"
            if connection.vendor == "postgresql"
            else "SELECT CONNECTION_ID()"
        )
        return cursor.fetchone()[0]


async def asession_id():
    return await sync_to_async(session_id)()


async def session_id_in_a_thread():
    return await asyncio.to_thread(session_id)


def _recover_from_an_error():
    with transaction.atomic():
        with contextlib.suppress(DatabaseError), transaction.atomic():
            try:
                bad_sql()
            finally:
                entered.set()
                gate.wait()
        write("recovered")


async def recover_from_an_error():
    await asyncio.to_thread(_recover_from_an_error)


def leave_open():
    transaction.atomic().__enter__()
    write("never committed")


async def aleave_open():
    await sync_to_async(leave_open)()


async def ablock():
    await sync_to_async(held.func)()


def complete_then_roll_back():
    with transaction.atomic():
        write(f"attempt {current_job().attempt}")
        current_job().complete(connection, "kept")
        if current_job().attempt == 1:
            raise Refused


def complete_twice():
    for text in ("first", "second"):
        with transaction.atomic():
            write(text)
            current_job().complete(connection)


def complete_with_no_transaction():
    current_job().step("one", int)
    current_job().complete(connection, 5)


def _reserve():
    with transaction.atomic(durable=True):
        write("reserved")
        current_job().complete_step(connection, 7)


def workflow():
    job = current_job()
    reserved = job.step("reserve", _reserve)
    return reserved + job.receive("paid")


async def aworkflow():
    job = current_job()
    reserved = await job.astep("reserve", sync_to_async(_reserve))
    await async_scheduler.schedule(SchedulerJob.call(write, "next"))
    return reserved + await job.areceive("paid")


def fan_out():
    scheduler.schedule(SchedulerJob.call(write, "next"))


def bad_sql():
    with connection.cursor() as cursor:
        cursor.execute("SELECT * FROM nowhere")
