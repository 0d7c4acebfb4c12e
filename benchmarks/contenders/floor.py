"""No scheduler: only the SQL that a durable job needs, straight on the driver.

A job that is due is inserted and later deleted. One that waits is also captured in between.
"""

from __future__ import annotations

import json
import queue
import threading
import time
from collections.abc import Sequence
from typing import Any

import psycopg2

from benchmarks import job
from benchmarks.contenders.base import MAX_PRODUCERS, Arguments, Plan, Threaded

_BATCH = 1000
_TABLE = """
    CREATE TABLE floor (
        id bigint PRIMARY KEY, run_at float8 NOT NULL, captured_at float8, arguments text
    ) WITH (fillfactor = 45);
    CREATE INDEX ON floor (run_at)
"""
_INSERT_ONE = "INSERT INTO floor VALUES (%s, %s, NULL, %s)"
_INSERT_MANY = """
    INSERT INTO floor
    SELECT (job ->> 'number')::bigint, %s, NULL, job FROM json_array_elements(%s) AS job
"""
_CAPTURE = "UPDATE floor SET captured_at = %s WHERE id BETWEEN %s AND %s RETURNING arguments"
_DELETE = "DELETE FROM floor WHERE id = ANY(%s::bigint[])"


class Floor(Threaded):
    def install(self) -> None:
        self._connect().execute(_TABLE)

    def start(self) -> None:
        self._cursors: queue.LifoQueue[Any] = queue.LifoQueue()
        for _ in range(MAX_PRODUCERS):
            self._cursors.put(self._connect())
        self._done: list[int] = []
        threading.Thread(target=self._delete_done, args=[self._connect()], daemon=True).start()

    def schedule(self, jobs: Sequence[Arguments], delay: float) -> None:
        cursor, run_at = self._cursors.get(), time.time() + delay
        if len(jobs) == 1:
            cursor.execute(_INSERT_ONE, (jobs[0]["number"], run_at, json.dumps(jobs[0])))
        else:
            cursor.execute(_INSERT_MANY, (run_at, json.dumps(jobs)))
        self._cursors.put(cursor)
        if not delay:
            self._run(jobs)

    def produce(self, plan: Plan) -> None:
        super().produce(plan)
        if plan.load.due_at is not None:
            threading.Timer(plan.load.due_at - time.time(), self._drain, [plan]).start()

    def _drain(self, plan: Plan) -> None:
        cursor = self._cursors.get()
        for first in range(plan.load.first, plan.load.first + len(plan.due), _BATCH):
            cursor.execute(_CAPTURE, (time.time(), first, first + _BATCH - 1))
            self._run([json.loads(arguments) for (arguments,) in cursor.fetchall()])

    def _run(self, jobs: Sequence[Arguments]) -> None:
        for arguments in jobs:
            job.work(**arguments)
            self._done.append(arguments["number"])

    def _delete_done(self, cursor: Any) -> None:
        while True:
            if len(self._done) < _BATCH:
                time.sleep(0.025)
            if batch := self._done[:_BATCH]:
                del self._done[: len(batch)]
                cursor.execute(_DELETE, ["{" + ",".join(map(str, batch)) + "}"])

    def _connect(self) -> Any:
        connection = psycopg2.connect(self.url)
        connection.autocommit = True
        return connection.cursor()
