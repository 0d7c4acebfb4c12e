"""Absurd on psycopg 3, with its default polling. It has workflows, and no other scenario."""

from __future__ import annotations

import asyncio
import functools
import threading
import time
from typing import Any

import absurd_sdk
import absurdctl
import psycopg
import uvloop

from benchmarks.job import work
from benchmarks.workflow_job import double, double_async, end, take_steps, take_steps_async

_CHILDREN = "children"
"""It refuses to wait for a child in the parent's own queue."""


class Absurd:
    """A worker has one connection, whatever its concurrency. `workers` share out the jobs."""

    def __init__(
        self, url: str, workers: int = 1, client: bool = False, in_memory_workers: int = 1
    ) -> None:
        self.url = url
        self._workers = 0 if client else min(workers, in_memory_workers)
        self._concurrency = max(1, in_memory_workers // workers)

    def install(self) -> None:
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(absurdctl.BUNDLED_SCHEMA_SQL)
        for queue in ("default", _CHILDREN):
            self._client.create_queue(queue)

    def start(self) -> None:
        for _ in range(self._workers):
            self._serve(
                "default", steps=_steps, sleep=_sleep, receive=_receive, fan_in=self._fan_in
            )

    def begin(self, workflow: str, *args: float) -> str:
        if workflow == "fan_in":
            self._serve_children()
        return str(self._client.spawn(workflow, args, queue="default")["task_id"])

    def signal(self, task_id: str) -> None:
        self._client.emit_event(task_id, time.time())

    @functools.cached_property
    def _client(self) -> absurd_sdk.Absurd:
        return absurd_sdk.Absurd(self.url)

    @functools.cache  # noqa: B019
    def _serve_children(self) -> None:
        """Only when needed, or its polls would count among the statements of a step."""
        self._serve(_CHILDREN, batch_size=100, child=lambda number, _: double(number))

    def _serve(self, queue: str, batch_size: int | None = None, **tasks: Any) -> None:
        app = absurd_sdk.Absurd(self.url, queue_name=queue)
        for name, task in tasks.items():
            app.register_task(name)(task)
        options = {"concurrency": self._concurrency, "batch_size": batch_size}
        threading.Thread(target=app.start_worker, kwargs=options, daemon=True).start()

    def _fan_in(self, args: list[int], task: absurd_sdk.TaskContext) -> None:
        spawn = functools.partial(self._client.spawn, "child", queue=_CHILDREN)
        children = [spawn(n, idempotency_key=f"{task.task_id}-{n}") for n in range(*args)]
        end(0, [task.await_task_result(each["task_id"], _CHILDREN).result for each in children])


class AbsurdAsync(Absurd):
    """Its workers are coroutines on one loop. Only steps are timed so."""

    def start(self) -> None:
        threading.Thread(target=uvloop.run, args=(self._serve_all(),), daemon=True).start()

    async def _serve_all(self) -> None:
        apps = [absurd_sdk.AsyncAbsurd(self.url) for _ in range(self._workers)]
        for app in apps:
            app.register_task("steps")(_steps_async)
        await asyncio.gather(*(app.start_worker(concurrency=self._concurrency) for app in apps))


def _steps(args: list[Any], task: absurd_sdk.TaskContext) -> None:
    take_steps(*args, lambda n: task.step(f"s{n}", lambda: double(n)))


async def _steps_async(args: list[Any], task: absurd_sdk.AsyncTaskContext) -> None:
    await take_steps_async(*args, lambda n: task.step(f"s{n}", lambda: double_async(n)))


def _sleep(args: list[Any], task: absurd_sdk.TaskContext) -> None:
    number, seconds = args
    work(number, 0)
    task.sleep_for("sleep", seconds)
    end(number)


def _receive(args: list[int], task: absurd_sdk.TaskContext) -> None:
    (number,) = args
    work(number, 0)
    end(number, task.await_event(str(task.task_id)))
