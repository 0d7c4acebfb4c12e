"""Finds what a downgrade would lose."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from mistral_sched.errors import SchemaError
from mistral_sched.records import SCHEDULE_PREFIX
from mistral_sched.stores.sql.migration.additions import NewColumn, NewTable
from mistral_sched.stores.sql.migration.ddl import Ddl
from mistral_sched.stores.sql.migration.revisions import Script
from mistral_sched.stores.sql.schema import jobs

_NAMED = 20
_PAGE = 5000


def refuse_any(ddl: Ddl, undone: Sequence[Script], to: str) -> None:
    if ddl.connection is None or not undone:
        return
    found = itertools.chain(
        _tables(ddl, ddl.connection, undone), _jobs(ddl, ddl.connection, undone)
    )
    if named := list(itertools.islice(found, _NAMED)):
        rest = sum(1 for _ in found)
        raise SchemaError(
            f"schema {to} cannot hold {', '.join(named)}{f', and {rest:,} more' if rest else ''}; "
            "let them finish or remove them, then downgrade again"
        )


def _additions(undone: Sequence[Script], kind: type[Any]) -> list[Any]:
    return [each for script in undone for each in script.ADDITIONS if isinstance(each, kind)]


def _tables(ddl: Ddl, connection: sa.Connection, undone: Sequence[Script]) -> Iterator[str]:
    for addition in _additions(undone, NewTable):
        name, [key] = addition.table.name, addition.table.primary_key
        if ddl.has_table(name):
            table = sa.table(name, sa.column(key.name), schema=ddl.schema)
            kept = connection.scalars(table.select().where(sa.text(addition.kept)))
            yield from (f"{value} in {name}" for value in kept.all())


def _jobs(ddl: Ddl, connection: sa.Connection, undone: Sequence[Script]) -> Iterator[str]:
    added = [
        addition.column.name
        for addition in _additions(undone, NewColumn)
        if addition.table == jobs.name
        and not addition.disposable
        and ddl.has_column(jobs.name, addition.column.name)
    ]
    names = ("id", "status", "controls", *added)
    table = sa.table(jobs.name, *(sa.column(name) for name in names), schema=ddl.schema)
    filled = [table.c[name].is_not(None) for name in added]
    page = (
        sa.select(table.c.id, table.c.status, table.c.controls, *filled)
        .where(sa.or_(table.c.status != 0, table.c.controls.is_not(None), *filled))
        .order_by(table.c.id)
        .limit(_PAGE)
    )
    job_id = ""
    while rows := connection.execute(page.where(table.c.id > job_id)).all():
        for job_id, status, text, *has_value in rows:
            controls = _parse(text)
            lost = [what for script in undone for what in script.unknown_before(status, controls)]
            lost += (f"column {name}" for name in itertools.compress(added, has_value))
            if lost:
                yield f"{_name(job_id, controls)} ({', '.join(dict.fromkeys(lost))})"


def _parse(text: str | None) -> dict[str, Any]:
    """Corrupt controls are no worse off after a downgrade."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(controls := json.loads(text or "{}"), dict):
            return controls
    return {}


def _name(job_id: str, controls: dict[str, Any]) -> str:
    recurrence = controls.get("recurrence")
    if job_id.startswith(SCHEDULE_PREFIX) and isinstance(recurrence, list) and recurrence:
        return f"schedule {recurrence[0]}"
    return f"job {job_id}"
