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

_FIELDS = ["func_name" if f.name == "call" else f.name for f in dataclasses.fields(Job)]
_STATES = {int(state): state for state in State}

BRIEF_COLUMNS = tuple(_FIELDS[:-2])
"""In the order of `Job`'s fields, so that a row can be passed to it."""
COLUMNS = (*BRIEF_COLUMNS, *Call._fields[1:], *_FIELDS[-2:])
"""Those of a whole job. A row may stop before the rest of the call, or before the last two."""
_BRIEF = len(BRIEF_COLUMNS)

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
    found = [Job(*row[:_BRIEF]) for row in rows]
    if rows and len(rows[0]) == _BRIEF:
        unread = {name: Call(name, None, UNREAD, None, None) for name in {row[2] for row in rows}}
        for job, row in zip(found, rows, strict=True):
            job.call = unread[row[2]]
    else:
        for job, row in zip(found, rows, strict=True):
            factory_name, arguments, serializers, context = row[_BRIEF : _BRIEF + 4]
            call = (row[2], factory_name, arguments, serializers, context and Secret(context))
            job.call = tuple.__new__(Call, call)
            if len(row) == len(COLUMNS):
                job.error, job.progress = row[-2:]
    for job in found:
        job.state = _STATES[job.state]
        if job.serial is not False:  # only PostgreSQL has real booleans
            job.serial, job.cancelled, job.tick = job.serial == 1, job.cancelled == 1, job.tick == 1
        if job.limit_name and isinstance(job.limit_name, bytes):
            job.limit_name = job.limit_name.decode()
    return found


def captured_columns(source: Source, length: Callable[..., Expression]) -> list[Expression]:
    """What a capture returns after the id. Large arguments and contexts are left unread."""
    columns = {name: source.columns[name] for name in COLUMNS[1:-2]}
    arguments, context = columns["arguments"], columns["context"]
    size = sa.func.coalesce(length(arguments), 0) + sa.func.coalesce(length(context), 0)
    columns["arguments"] = sa.case((size <= LARGE_CALL, arguments), else_=UNREAD)
    columns["context"] = sa.case((size <= LARGE_CALL, context))
    return [*columns.values()]
