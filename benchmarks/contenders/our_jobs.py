"""Each kind of job that ours is timed with. All note their start, and do nothing else."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime, timezone
from uuid import UUID

import pydantic

from benchmarks.contenders.base import TEXT, Kind
from benchmarks.job import work, work_async
from mistral_sched import Limit, Retry, SchedulerJob, current_job

_AT_ONCE = Retry(attempts=2, delay=0)


class Line(pydantic.BaseModel):
    product: str
    quantity: int
    price: float


class Order(pydantic.BaseModel):
    id: UUID
    placed_at: datetime
    lines: list[Line]


_ORDER = Order(
    id=UUID(int=7),
    placed_at=datetime(2026, 1, 1, tzinfo=timezone.utc),
    lines=[Line(product=f"product-{n}", quantity=n, price=n + 0.5) for n in range(3)],
)


def fail_once(number: int, seconds: float) -> None:
    if current_job().attempt == 1:
        raise ConnectionError(f"job {number} could not reach its service")
    work(number, seconds)


def with_order(number: int, seconds: float, order: Order) -> None:
    work(number, seconds)


def _untyped(number: int, seconds: float) -> SchedulerJob:
    return SchedulerJob(func_name=work, func_args={"number": number, "seconds": seconds})


def _limited(number: int, seconds: float) -> SchedulerJob:
    limit = Limit(f"customer-{number % 500}", concurrent=5)
    return SchedulerJob.call(work, number, seconds).options(limit=limit)


def _failing(number: int, seconds: float) -> SchedulerJob:
    return SchedulerJob.call(fail_once, number, seconds).options(retry=_AT_ONCE)


MAKERS: dict[Kind, Callable[[int, float], SchedulerJob]] = {
    "typed": lambda number, seconds: SchedulerJob.call(work, number, seconds),
    "untyped": _untyped,
    "limited": _limited,
    "failing once": _failing,
    "async def": lambda number, seconds: SchedulerJob.call(work_async, number, seconds),
    "nested model": lambda number, seconds: SchedulerJob.call(with_order, number, seconds, _ORDER),
    "10 KB": lambda number, seconds: SchedulerJob.call(work, number, seconds, TEXT),
}
