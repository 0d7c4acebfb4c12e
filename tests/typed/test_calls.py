"""How a typed call's arguments reach their parameters."""

import asyncio
import functools
import subprocess
import sys
from datetime import date
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest

from mistral_sched import InvalidJob, RetryAfter, SchedulerJob
from mistral_sched.aio import AsyncScheduler

ID = UUID(int=7)


@pytest.fixture
def run(manual_scheduler):
    def run(function, *args, **kwargs):
        job = SchedulerJob.call(function, *args, **kwargs).options(keep=9)
        return manual_scheduler.result(manual_scheduler.schedule(job).id)

    return run


def target(value: UUID):
    return value


def every_kind(first: int, /, *rest: date, flag: bool = True, **more: UUID):
    return [first, rest, flag, more]


def decorator(wrapper):
    return lambda function: functools.wraps(function)(wrapper(function))


reads = decorator(lambda f: lambda *args, **kwargs: (args, kwargs, f(*args, **kwargs)))
supplies = decorator(lambda f: lambda *args, **kwargs: f(*args, db="handle", **kwargs))
supplies_first = decorator(lambda f: lambda *args, **kwargs: f("handle", *args, **kwargs))
takes = decorator(lambda f: lambda *args, force=False, **kwargs: (force, f(*args, **kwargs)))
takes_first = decorator(lambda f: lambda tenant, *args, **kwargs: (tenant, f(*args, **kwargs)))
narrows = decorator(lambda f: lambda order: f(order, "handle"))


def _ship(order: int, db: str):
    return order, db


def _ship_with(db: str, order: int, rush: bool = False):
    return order, db, rush


read = reads(_ship)
supplied = supplies(_ship)
supplied_first = supplies_first(_ship_with)
stacked = reads(takes(supplies(_ship)))
taken_first = takes_first(_ship)
narrowed = narrows(_ship)
partial = functools.partial(supplied)
cached = functools.cache(_ship)
named_partial = functools.wraps(_ship_with)(functools.partial(_ship_with, "handle"))


def bare(*args, **kwargs):
    return args, kwargs


class Depot:
    @classmethod
    @supplies
    def ship(cls, order: int, db: str):
        return order, db


@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [
        (every_kind, (1, date.min, date.max), {"first": ID, "rest": ID, "more": ID}),
        (bare, (1, (2,)), {"args": 3, "kwargs": {}}),
        (read, (1, "a"), {}),
        (read, (1,), {"db": "a"}),
        (read, (), {"db": "a", "order": 1}),
        (supplied, (1,), {}),
        (supplied_first, (1,), {}),
        (supplied_first, (1, True), {}),
        (supplied_first, (), {"order": 1}),
        (stacked, (1,), {"force": True}),
        (taken_first, ("acme", 1, "a"), {}),
        (narrowed, (1,), {}),
        (partial, (1,), {}),
        (named_partial, (1,), {}),
        (cached, (1, "a"), {}),
        (Depot.ship, (1,), {}),
    ],
)
def test_a_job_is_called_as_it_was_written(run, function, args, kwargs):
    assert repr(run(function, *args, **kwargs)) == repr(function(*args, **kwargs))


@pytest.mark.parametrize(
    ("function", "args", "kwargs", "reason"),
    [
        (target, (), {}, "missing .* 'value'"),
        (target, (ID,), {"valeu": 1}, "no argument 'valeu'"),
        (target, (ID,), {"value": ID}, "given twice"),
        (target, (ID, ID), {}, "takes 1 positional"),
        (every_kind, (1, 2), {}, "expected date"),
        (every_kind, (1,), {"id": 2}, "'id' .* expected UUID"),
        (read, (1.5, "a"), {}, "'order' .* expected int.* decorator"),
        (read, (1, "a"), {"bd": 1}, "no argument 'bd'.* decorator"),
        (narrowed, (), {}, "missing .* 'order'"),
    ],
)
def test_a_wrong_call_is_refused(function, args, kwargs, reason):
    with pytest.raises(InvalidJob, match=reason):
        SchedulerJob.call(function, *args, **kwargs)


def test_an_unknown_option_is_refused():
    with pytest.raises(InvalidJob, match=r"no option delay; use .*run_after"):
        SchedulerJob.call(target, ID).options(delay=1)


def test_arguments_are_shown_by_name(manual_scheduler):
    job = SchedulerJob.call(supplied, 1)
    assert job.func_args == manual_scheduler.schedule(job).func_args == {"order": 1}


UNIMPORTED = """
if TYPE_CHECKING:
    from fractions import Fraction
    from shop import Till

@dataclass
class Line:
    price: Decimal
    share: Fraction
    till: Till | None = None

def run(line: Line, till: Till | None = None) -> Till | Line:
    return line
"""


@pytest.mark.parametrize("postponed", [True, False] if sys.version_info >= (3, 14) else [True])
def test_an_annotation_need_not_be_importable(run, deploy, postponed):
    app = deploy(UNIMPORTED, postponed=postponed)
    line = app.Line(Decimal(1), 0.5)
    assert run(app.run, line, None) == line
    with pytest.raises(InvalidJob, match="at price, expected Decimal"):
        run(app.run, app.Line(1, 0.5))


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is new in Python 3.12")
def test_aliases_and_type_parameters_are_followed(run, deploy):
    app = deploy("type Days = date | list[Days]\ndef run[T: int](days: Days, n: T): return days")
    assert run(app.run, [[date.min]], 1) == [[date.min]]
    for args in (([["today"]], 1), (date.min, "1")):
        with pytest.raises(InvalidJob, match="expected"):
            run(app.run, *args)


def test_a_result_may_be_awaited_from_the_manual_scheduler(manual_scheduler):
    job = manual_scheduler.schedule(SchedulerJob.call(target, ID).options(keep=9))
    assert asyncio.run(AsyncScheduler(manual_scheduler).result(job.id, 30)) == ID


def test_the_constructor_still_takes_only_json(manual_scheduler):
    with pytest.raises(InvalidJob, match=r"SchedulerJob\.call"):
        manual_scheduler.schedule(SchedulerJob(0, None, target, {"value": ID}))
    job = manual_scheduler.schedule(SchedulerJob(0, None, target, {"value": str(ID)}, keep=9))
    assert manual_scheduler.result(job.id) == str(ID)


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
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    errors = [line.split(":")[1] for line in done.stdout.splitlines() if ": error:" in line]
    assert errors == ["4", "5", "6"], done.stdout + done.stderr


def take_texts(texts: list[str]) -> None:
    pass


def test_one_text_repeated_is_refused_before_it_is_written_out():
    with pytest.raises(InvalidJob, match="store it elsewhere"):
        SchedulerJob.call(take_texts, ["x" * 10**6] * 10**5)
