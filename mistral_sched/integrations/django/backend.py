"""The backend for `django.tasks`, and for its backport.

A task is an ordinary job, whose `func_name` is the task's path. Its keyword arguments are the job's
own, and the rest of the call is in one more.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any

from asgiref.sync import sync_to_async
from django.apps import apps
from django.conf import settings
from django.core import checks
from django.db import connections
from django.utils import timezone
from django.utils.module_loading import import_string

from mistral_sched import views
from mistral_sched.calls.encoding import Encoded, encode_value, storable
from mistral_sched.calls.loading import Loader, Unloadable
from mistral_sched.calls.naming import as_function
from mistral_sched.controls import QUEUE_NAME, QUEUE_RULE, seconds
from mistral_sched.engine import current
from mistral_sched.errors import InvalidJob
from mistral_sched.integrations.django import site
from mistral_sched.job import (
    DECLARED,
    OWN_CHECK,
    FailedAttempt,
    SchedulerJob,
    StoredJob,
    declared_on,
)
from mistral_sched.listeners import Listener
from mistral_sched.records import time_in

_IS_BACKPORT = "django_tasks" in settings.INSTALLED_APPS or not importlib.util.find_spec(
    "django.tasks"
)
_PACKAGE = "django_tasks" if _IS_BACKPORT else "django.tasks"
if not importlib.util.find_spec(_PACKAGE):
    raise ImportError("before Django 6, tasks need their backport; install django-tasks")
api, backends, errors, signals, _ = (  # importing `checks` registers them
    importlib.import_module(f"{_PACKAGE}.{name}")
    for name in ("base", "backends.base", "exceptions", "signals", "checks")
)
normalize = import_string(
    f"{'django_tasks.utils' if _IS_BACKPORT else 'django.utils.json'}.normalize_json"
)
InvalidTask = errors.InvalidTaskError if _IS_BACKPORT else errors.InvalidTask
Status = api.TaskResultStatus

CALL = "django.task"
"""The argument that has the positional ones, and what `using` has changed."""
KEEP = 7 * 86400
_STATUS = {"waiting": Status.READY, "running": Status.RUNNING, "done": Status.SUCCESSFUL}
_ENDED = {"cancelled": "JobCancelled", "expired": "JobExpired"}
_loader = functools.lru_cache(8)(Loader)


class Backend(backends.BaseTaskBackend):  # type: ignore[name-defined]
    """Django makes one for each thread, and at import, so it holds nothing."""

    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def validate_task(self, task: Any) -> None:
        super().validate_task(task)
        if not QUEUE_NAME.fullmatch(task.queue_name):
            raise InvalidTask(f"The name of a queue is {QUEUE_RULE}, not {task.queue_name!r}.")
        if declared_on(task.func).keys() & {"queue", "priority"}:
            raise InvalidTask("Give a task's queue_name and priority to @task, not @job_defaults.")

    def enqueue(self, task: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.validate_task(task)
        if getattr(sys.modules.get(task.func.__module__), task.name, None) is task.func:
            raise InvalidTask(f"An engine finds a task by name; put @task on {task.module_path}.")
        scheduler, run_at = site.current(), task.run_after
        call = {"args": args, "priority": int(task.priority), "backend": self.alias}
        if run_at is not None:
            call["run_after"] = run_at.isoformat()
            run_at = run_at if timezone.is_aware(run_at) else timezone.make_aware(run_at)
        arguments = json.loads(json.dumps(normalize({**kwargs, CALL: call})))
        keep = self.options.get("keep", scheduler.settings.finished_job_retention or KEEP)
        options = {"keep": keep, **declared_on(task.func), "run_at": run_at}
        options |= {"queue": task.queue_name, "priority": call["priority"]}
        try:
            job = scheduler.schedule(SchedulerJob(0, None, task.module_path, arguments, **options))
        except InvalidJob as error:
            raise InvalidJob(str(error).replace(f"argument {CALL!r}", "an argument")) from None
        result = _result(task, job.id, Status.READY, arguments)
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        scheduler, job_id = site.current(), storable(str(result_id))
        try:
            if job := views.get_job(scheduler.store, job_id, scheduler.session_provider()):  # type: ignore[misc]
                nodes = scheduler.store.nodes() if job.state == "running" else []
                return _of_job(job, next((n.name for n in nodes if n.id == job.owner), None))
            for record in scheduler.history(id=job_id):
                return _of_record(record)
            if job := scheduler.get(job_id):  # the caller has ended it, and is yet to commit
                return _of_job(job)
        except Unloadable as reason:
            raise errors.TaskResultDoesNotExist(result_id) from reason
        raise errors.TaskResultDoesNotExist(result_id)

    def check(self, **_: object) -> Iterator[Any]:
        def error(problem: object, number: int) -> Any:
            return checks.Error(
                f"TASKS[{self.alias!r}]: {problem}", id=f"mistral_sched.E00{number}"
            )

        if not apps.is_installed(site.APP):
            yield error(f"this backend needs {site.APP!r} in INSTALLED_APPS", 3)
        try:
            if self.options.keys() - {"keep"}:
                raise InvalidJob(f"its only option is keep; the others go in {site.SETTING}")
            seconds("keep", self.options.get("keep") or 0)
        except InvalidJob as reason:
            yield error(reason, 4)


def queues() -> list[str]:
    """Those of the site's backends that are ours."""
    handler = importlib.import_module(_PACKAGE).task_backends
    return sorted(q for each in handler.all() if isinstance(each, Backend) for q in each.queues)


# Results.


def _result(
    task: Any,
    job_id: str,
    status: Any,
    arguments: dict[str, Any] | None,
    *,
    attempts: int = 0,
    failures: Sequence[FailedAttempt] = (),
    node: str | None = None,
    started_at: datetime | None = None,
    finished_at: datetime | None = None,
) -> Any:
    """`node` and `started_at` are those of the last attempt, unless it is among `failures`."""
    kwargs = dict(arguments or {})
    call = kwargs.pop(CALL, {})
    nodes = {each.attempt: each.node for each in failures} | ({attempts: node} if node else {})
    starts = [*filter(None, [*(each.started_at for each in failures), started_at])]
    first, last = (starts[0], starts[-1]) if starts else (None, None)
    times = [views.utc(time_in(job_id) or 0), first, last, finished_at]
    for place, moment in enumerate(times):  # they come from several clocks
        times[place] = moment and max(filter(None, times[: place + 1]))
    enqueued_at, started_at, last_attempted_at, finished_at = map(_local, times)
    return api.TaskResult(
        task=task,
        id=job_id,
        status=status,
        enqueued_at=enqueued_at,
        started_at=started_at,
        last_attempted_at=last_attempted_at,
        finished_at=finished_at,
        args=call.get("args", []),
        kwargs=kwargs,
        backend=task.backend,
        errors=[_error(each.exception_class, each.traceback) for each in failures],
        worker_ids=[nodes.get(number + 1, "unknown") for number in range(attempts)],
    )


def _local(moment: datetime | None) -> Any:
    return timezone.make_naive(moment) if moment and not settings.USE_TZ else moment


def _error(kind: str, traceback: str) -> Any:
    path = kind if "." in kind else f"builtins.{kind}"
    return api.TaskError(exception_class_path=path, traceback=f"{traceback.rstrip()}\n")


def _as_enqueued(task: Any, queue: str, arguments: dict[str, Any] | None) -> Any:
    """A copy is made without `using`, which would refuse a queue that has been dropped since."""
    call = (arguments or {}).get(CALL, {})
    run_after = call.get("run_after") and datetime.fromisoformat(call["run_after"])
    fields = {"queue_name": queue, "run_after": run_after}
    fields |= {name: call[name] for name in ("priority", "backend") if name in call}
    if all(getattr(task, name) == value for name, value in fields.items()):
        return task
    copy = object.__new__(type(task))
    for name in task.__dataclass_fields__:
        object.__setattr__(copy, name, fields.get(name, getattr(task, name)))
    return copy


def _of_stored(job: Any, status: Any, **last_attempt: Any) -> Any:
    """For a job or a record, whose arguments are parsed only here."""
    function = _loader(site.current().settings.allowed_modules).load(job.func_name)
    if not isinstance(task := getattr(function, "task", None), api.Task):
        raise Unloadable(f"{job.func_name} is not a task")
    arguments = job.func_args
    task = _as_enqueued(task, job.queue, arguments)
    return _result(
        task, job.id, status, arguments, attempts=job.attempt, failures=job.errors, **last_attempt
    )


def _of_job(job: StoredJob, node: str | None = None) -> Any:
    status = _STATUS.get(job.state, Status.FAILED)
    return _of_stored(job, status, node=node, started_at=job.captured_at, finished_at=job.failed_at)


def _of_record(record: Any) -> Any:
    """A task that was cancelled, expired, or lost its result, has failed."""
    status = Status.FAILED if record.error else _STATUS.get(record.outcome, Status.FAILED)
    node = record.node if record.started_at else None
    result = _of_stored(
        record, status, node=node, started_at=record.started_at, finished_at=record.finished_at
    )
    if status == Status.FAILED:
        kind = f"mistral_sched.errors.{_ENDED.get(record.outcome, 'SchedulerError')}"
        result.errors.append(_error(kind, record.error or f"the task ended as {record.outcome}"))
    object.__setattr__(result, "_return_value", record.result)
    return result


# Running.


@as_function.register(api.Task)
@functools.lru_cache(4096)
def _runner(task: Any) -> Callable[..., Any]:
    """What the engine calls for a task. It passes for the task's own function."""

    def call(result: Any) -> Any:
        context = [api.TaskContext(task_result=result)] if task.takes_context else []
        return task.func(*context, *result.args, **result.kwargs)

    def run(**arguments: Any) -> Encoded:
        result = _start(task, arguments)
        try:
            value = call(result)
        except Exception:
            _tell_if_completed()
            raise
        return _finish(result, value)

    async def arun(**arguments: Any) -> Any:
        result = await sync_to_async(_start)(task, arguments)  # a receiver may use the ORM
        try:
            value = await call(result)
        except Exception:
            await sync_to_async(_tell_if_completed)()
            raise
        return await sync_to_async(_finish)(result, value)

    def check(arguments: dict[str, Any]) -> None:
        kwargs = dict(arguments)
        args = [None] * task.takes_context + kwargs.pop(CALL, {}).get("args", [])
        try:
            inspect.signature(task.func, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidJob(str(error)) from None

    runner = functools.wraps(task.func)(arun if inspect.iscoroutinefunction(task.func) else run)
    declared = {**declared_on(task.func), "queue": task.queue_name, "priority": int(task.priority)}
    vars(runner).update({"task": task, DECLARED: declared, OWN_CHECK: check})
    return runner


def _start(task: Any, arguments: dict[str, Any]) -> Any:
    state = current.active.get()
    assert state is not None
    job, scheduler = state.job, site.current()
    earlier = scheduler.get(job.id) if job.attempt > 1 else None
    result = _result(
        *(_as_enqueued(task, job.queue, arguments), job.id, Status.RUNNING, arguments),
        attempts=job.attempt,
        failures=earlier.errors if earlier else (),
        node=scheduler.settings.node_name,
        started_at=views.utc(scheduler.store.clock.local.time()),
    )
    signals.task_started.send_robust(Backend, task_result=result)
    return result


def _tell_if_completed() -> bool:
    """A task that has committed `complete` has succeeded, with the result that it gave there."""
    state = current.active.get()
    records = site.current().history(id=state.job.id) if state and state.completed else []
    for record in records:
        signals.task_finished.send_robust(Backend, task_result=_of_record(record))
    return bool(records)


def _finish(result: Any, value: object) -> Encoded:
    if _tell_if_completed():
        return Encoded(None)
    state, scheduler = current.active.get(), site.current()
    encoded = encode_value(normalize(value), scheduler.settings.max_job_size)
    if encoded.error:
        raise ValueError(f"the task's result {encoded.error}")
    if state and not (state.timed_out or state.told_to_stop):  # or it has not succeeded
        now = max(_local(views.utc(scheduler.store.clock.local.time())), result.last_attempted_at)
        for name, new in [
            ("status", Status.SUCCESSFUL),
            ("finished_at", now),
            ("_return_value", views.value_in(encoded.text)),
        ]:
            object.__setattr__(result, name, new)
        signals.task_finished.send_robust(Backend, task_result=result)
    return encoded


class FailureSignal(Listener):
    """Only the engine knows that a failure is the last, and of timeouts and crashes."""

    def failed(self, job: StoredJob, exception: BaseException) -> None:
        with contextlib.suppress(Unloadable):
            result, traceback = _of_job(job), exception.__traceback__
            try:
                raise exception  # receivers log `sys.exc_info()`
            except BaseException:
                exception.__traceback__ = traceback
                signals.task_finished.send_robust(Backend, task_result=result)
        if not site.is_testing():
            connections.close_all()  # those of the engine's thread, if a receiver has opened any
