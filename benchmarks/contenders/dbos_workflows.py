"""DBOS Transact's workflows, on its default settings. Its pool has 20 connections.

Each starts at once on a thread of its own, which is quicker than through a queue.
"""

from __future__ import annotations

import time

from dbos import DBOS

from benchmarks import workflow_job
from benchmarks.contenders.dbos import Dbos
from benchmarks.job import work
from benchmarks.workflow_job import end, take_steps

_step = DBOS.step()(workflow_job.double)


@DBOS.workflow()
def steps(first: int, since: float, until: float) -> None:
    take_steps(first, since, until, _step)


@DBOS.workflow()
def sleep(number: int, seconds: float) -> None:
    work(number, 0)
    DBOS.sleep(seconds)
    end(number)


@DBOS.workflow()
def receive(number: int) -> None:
    work(number, 0)
    end(number, DBOS.recv("signal"))


@DBOS.workflow()
def child(number: int) -> int:
    return workflow_job.double(number)


@DBOS.workflow()
def fan_in(count: int) -> None:
    children = [DBOS.start_workflow(child, number) for number in range(count)]
    end(0, [each.get_result() for each in children])


class DbosWorkflows(Dbos):
    def __init__(self, url: str, client: bool = False, in_memory_workers: int = 0) -> None:
        super().__init__(url, polling_interval=1)  # of queues, and it has none
        self._is_client = client

    def start(self) -> None:
        if not self._is_client:
            super().start()

    def begin(self, workflow: str, *args: float) -> str:
        return DBOS.start_workflow(globals()[workflow], *args).workflow_id

    def signal(self, workflow_id: str) -> None:
        self._client.send(workflow_id, time.time(), "signal")
