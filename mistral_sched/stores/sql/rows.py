"""Jobs as rows, and the tables that they are read from."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import sqlalchemy as sa

from mistral_sched.batches import transposed
from mistral_sched.records import LARGE_CALL, UNREAD, Call, Job, Secret, State
from mistral_sched.stores.sql.dialects.base import Expression
from mistral_sched.stores.sql.pool import Rows
from mistral_sched.stores.sql.schema import jobs

_TEXTS = ("error", "progress")
_FIELDS = [field.name for field in dataclasses.fields(Job) if field.name not in ("call", *_TEXTS)]
_CALL, _AFTER_CALL = len(_FIELDS), len(_FIELDS) + len(Call._fields)
_STATES = {int(state): state for state in State}

COLUMNS = (*_FIELDS, *Call._fields, *_TEXTS)
"""Those of a whole job. The large ones come last, and a row may stop short of them."""
BRIEF_COLUMNS = COLUMNS[: _CALL + 1]

_USUAL = ("id", "run_at", "key", "owner", "captured_at", "token", "attempt", *Call._fields)
_UNUSUAL = tuple(name for name in COLUMNS if name not in _USUAL)
_BLANK = Job("", 0, Call("", None, None, None, None))
_unusual_of = operator.attrgetter(*_UNUSUAL)
# A column that has no default is always in use, since no job has None there.
_UNSET = (*({"token": 0, "attempt": 0}.get(n) for n in _USUAL), *_unusual_of(_BLANK))
_STATE = len(_USUAL) + _UNUSUAL.index("state")


class Source(NamedTuple):
    """A table in which users' reads look for jobs."""

    table: sa.Table
    columns: Mapping[str, Expression]
    """An expression for each of `COLUMNS`."""
    due: Expression
    """The indexed column of due times. Its type takes seconds as a parameter."""
    states: Sequence[State]


JOBS = Source(jobs, dict(jobs.c.items()), jobs.c.run_at, tuple(State))


def rows_of(new: Sequence[Job]) -> tuple[tuple[str, ...], list[tuple[Any, ...]]]:
    """The columns in which any of the jobs differs from the default, and the values of those."""
    usual = (
        (j.id, j.run_at, j.key, j.owner, j.captured_at, j.token, j.attempt, *j.call) for j in new
    )
    columns: list[list[Any]] = transposed(usual, len(_USUAL))
    if any(map(_UNSET[len(_USUAL) :].__ne__, map(_unusual_of, new))):  # few jobs pay for these
        columns += transposed(map(_unusual_of, new), len(_UNUSUAL))
        columns[_STATE] = list(map(int, columns[_STATE]))  # drivers may send an enum's name
    used = list(map(len(new).__ne__, map(list.count, columns, _UNSET)))
    return (*compress(_USUAL + _UNUSUAL, used),), list(zip(*compress(columns, used), strict=True))


def read_jobs(rows: Rows) -> list[Job]:
    """Every job pays for this at its capture, so it calls as little as it can."""
    found, new = [], tuple.__new__
    for row in rows:
        call = row[_CALL:_AFTER_CALL]
        if len(call) == 1:
            call = (*call, None, UNREAD, None, None)
        elif call[-1] is not None:
            call = (*call[:-1], Secret(call[-1]))
        job = Job(row[0], row[1], new(Call, call), *row[2:_CALL], *row[_AFTER_CALL:])
        job.state = _STATES[job.state]
        if job.serial is not False:  # only PostgreSQL has real booleans
            job.serial, job.cancelled, job.tick = job.serial == 1, job.cancelled == 1, job.tick == 1
        if isinstance(job.limit_name, bytes):
            job.limit_name = job.limit_name.decode()
        found.append(job)
    return found


def unless_large(call: Sequence[Expression], length: Callable[..., Expression]) -> list[Expression]:
    """The columns of a `Call`, with the arguments and the context left unread if they are large."""
    func_name, factory_name, arguments, serializers, context = call
    size = sa.func.coalesce(length(arguments), 0) + sa.func.coalesce(length(context), 0)
    small = size <= LARGE_CALL
    arguments = sa.case((small, arguments), else_=UNREAD)
    return [func_name, factory_name, arguments, serializers, sa.case((small, context))]
