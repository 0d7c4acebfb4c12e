"""Typed calls."""

import asyncio
import enum
import functools
import itertools
import json
import subprocess
import sys
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest

from mistral_sched import InvalidJob, JobFailed, Retry, RetryAfter, SchedulerError, SchedulerJob
from mistral_sched.aio import AsyncScheduler


class Size(enum.Enum):
    SMALL = "s"


@dataclass
class Line:
    size: Size
    price: Decimal


class Order(pydantic.BaseModel):
    id: UUID = pydantic.Field(alias="orderId")
    lines: list[Line]


class Gift(Order):
    note: str


@dataclass(eq=False)
class Box:
    order: Order | None = None
    cap: float | None = None
    rest: object = None


ID = UUID(int=7)
ORDER = Order(orderId=ID, lines=[Line(Size.SMALL, Decimal("1.10"))])
seen = []


def target(value):
    seen.append(value)
    return value


@pytest.fixture
def annotate(monkeypatch):
    """Replaces `target` by a function that takes and returns this type."""

    def annotate(annotation, name="value"):
        space = {"__name__": __name__, "seen": seen, "T": annotation}
        exec(f"def target({name}: T) -> T:\n seen.append({name})\n return {name}", space)
        monkeypatch.setitem(globals(), "target", space["target"])
        return space["target"]

    seen.clear()
    return annotate


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (UUID, ID),
        (datetime, datetime(2030, 1, 2, 3, 4, 5, 6, timezone(timedelta(hours=2)))),
        (date, date(2030, 1, 2)),
        (timedelta, timedelta(days=-1, microseconds=1)),
        (Decimal, Decimal("0.10")),
        (Size, Size.SMALL),
        (tuple[int, str], (1, "a")),
        (Line, ORDER.lines[0]),
        (Order, ORDER),
        (dict[UUID, list[Order]] | None, {ID: [ORDER]}),
    ],
)
def test_a_value_arrives_and_returns_as_its_type(manual_scheduler, annotate, annotation, value):
    job = manual_scheduler.schedule(SchedulerJob.call(annotate(annotation), value).options(keep=9))
    assert __name__ not in json.dumps(job.func_args)
    result = manual_scheduler.result(job.id)
    assert [(each, type(each)) for each in (*seen, result)] == [(value, type(value))] * 2


def every_kind(first: int, /, *rest: date, flag: bool = True, **more: UUID):
    return [first, rest[0].year, flag, more["id"].int]


def test_every_kind_of_parameter_works(manual_scheduler):
    job = SchedulerJob.call(every_kind, 1, date(2030, 1, 1), id=ID).options(keep=9)
    assert manual_scheduler.result(manual_scheduler.schedule(job).id) == [1, 2030, True, 7]


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (int, "1"),
        (UUID, "hunter2"),
        (Annotated[int, pydantic.Field(gt=0)], 0),
        (list[Line], [{"size": "hunter2"}]),
        (object, ID),
        (Box, Box(order=Gift(orderId=ID, lines=[], note="lost"))),
        (Box, Box(cap=float("inf"))),
        (Box, Box(rest={"day": date(2030, 1, 1)})),
        (Box, Box(rest=itertools.count())),
        (str | UUID, str(ID)),
        (pydantic.SecretStr, pydantic.SecretStr("hunter2")),
    ],
)
def test_a_value_that_would_not_arrive_is_refused_at_the_call(annotate, annotation, value):
    with pytest.raises(InvalidJob, match="argument 'value' of target") as refusal:
        SchedulerJob.call(annotate(annotation), value)
    assert "hunter2" not in str(refusal.value)


def test_what_equals_only_itself_is_still_accepted(annotate):
    repeated_hour = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
    assert SchedulerJob.call(annotate(datetime), repeated_hour).func_args == {
        "value": "2030-10-27T02:30:00+01:00"
    }
    assert SchedulerJob.call(annotate(Box), Box(cap=1)).func_args["value"]["cap"] == 1


def with_session(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, session="opened", **kwargs)

    return wrapper


@with_session
def decorated(number: int, session=None):
    return [number, session]


def test_a_decorator_may_supply_an_argument(manual_scheduler):
    job = manual_scheduler.schedule(SchedulerJob.call(decorated, 1).options(keep=9))
    assert manual_scheduler.result(job.id) == [1, "opened"]


def unwritable(kind: str):
    return {"inside": itertools.count() if kind == "iterator" else pydantic.SecretStr("hunter2")}


@pytest.mark.parametrize("kind", ["iterator", "secret"])
def test_a_result_is_not_written_with_a_part_missing(manual_scheduler, kind):
    job = manual_scheduler.schedule(SchedulerJob.call(unwritable, kind).options(keep=9))
    with pytest.raises(SchedulerError, match=f"is done, but .* {kind}"):
        manual_scheduler.result(job.id)


def test_a_result_may_be_awaited_from_the_manual_scheduler(manual_scheduler):
    job = manual_scheduler.schedule(SchedulerJob.call(decorated, 1).options(keep=9))
    assert asyncio.run(AsyncScheduler(manual_scheduler).result(job.id, 30)) == [1, "opened"]


def test_a_missing_or_unknown_name_is_refused():
    with pytest.raises(InvalidJob, match=r"missing .* 'value'"):
        SchedulerJob.call(target)
    with pytest.raises(InvalidJob, match="'valeu'"):
        SchedulerJob.call(target, 1, valeu=1)
    with pytest.raises(InvalidJob, match="no option delay; use run_after"):
        SchedulerJob.call(target, 1).options(delay=1)


@pytest.mark.parametrize(("annotation", "name"), [(int, "value"), (UUID, "renamed")])
def test_a_stored_job_that_no_longer_fits_is_kept(manual_scheduler, annotate, annotation, name):
    job = SchedulerJob.call(annotate(UUID), ID).options(retry=Retry(delay=0))
    stored = manual_scheduler.schedule(job)
    annotate(annotation, name)
    with pytest.raises(JobFailed, match=r"no longer fits .* argument 'value'"):
        manual_scheduler.wait(stored.id)
    assert (seen, manual_scheduler.get(stored.id).func_args) == ([], {"value": str(ID)})


def test_the_constructor_still_takes_only_json(manual_scheduler, annotate):
    with pytest.raises(InvalidJob, match=r"SchedulerJob\.call"):
        manual_scheduler.schedule(SchedulerJob(0, None, annotate(UUID), {"value": ID}))
    manual_scheduler.schedule(SchedulerJob(0, None, target, {"value": str(ID)}))
    manual_scheduler.run_due()
    assert seen == [str(ID)]


@pytest.mark.parametrize("seconds", ["30", None, True, float("nan"), float("inf")])
def test_retry_after_takes_only_a_length_of_time(seconds):
    with pytest.raises(InvalidJob, match="number of seconds"):
        RetryAfter(seconds)


CHECKED = """\
from mistral_sched import SchedulerJob
def expire(order_id: int) -> None: ...
SchedulerJob.call(expire, order_id=1).options(run_after=900, key="k")
SchedulerJob.call(expire, order_id="1")
SchedulerJob.call(expire)
SchedulerJob.call(expire, 1).options(priority="high")
"""


@pytest.mark.slow
def test_mypy_objects_to_a_wrong_call(tmp_path):
    (tmp_path / "user.py").write_text(CHECKED)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(tmp_path / "user.py")]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    errors = [line.split(":")[1] for line in done.stdout.splitlines() if ": error:" in line]
    assert errors == ["4", "5", "6"], done.stdout + done.stderr
