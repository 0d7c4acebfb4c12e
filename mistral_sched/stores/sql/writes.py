"""Inserts and edits, in batches, on a connection of ours or in a caller's transaction."""

from __future__ import annotations

import contextlib
import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import length_hint
from typing import Any, NamedTuple

import sqlalchemy as sa
from msgspec.structs import replace

from mistral_sched.batches import ByColumn, batched, transposed
from mistral_sched.errors import InvalidJob
from mistral_sched.records import NOT_FAILED, Edit, Finished, Job, Row, Step
from mistral_sched.stores.sql import conditions as when
from mistral_sched.stores.sql.dialects.base import (
    Change,
    ChangeAndAdd,
    DeleteInto,
    Dialect,
    Expression,
    Statement,
    all_alike,
)
from mistral_sched.stores.sql.pool import AnyConnection, Connection, Params, Rows
from mistral_sched.stores.sql.rows import by_column
from mistral_sched.stores.sql.schema import SMALL_TABLES, history, jobs, locks, steps

_LOCKS = 4096
_STATEMENT_BYTES = 1_000_000
_ROW_BYTES = 120
"""What a row takes besides its text."""
_MAX_ROWS = 10_000


def insert_jobs(dialect: Dialect, conn: AnyConnection, new: Sequence[Job]) -> None:
    if new:
        insert_rows(dialect, conn, jobs, by_column(new))


def insert_records(dialect: Dialect, conn: AnyConnection, records: Sequence[Finished]) -> None:
    if records:
        insert_rows(dialect, conn, history, transposed(Finished._fields, records))


def _insert_steps(dialect: Dialect, conn: AnyConnection, new: Sequence[Step]) -> None:
    if new:
        insert_rows(dialect, conn, steps, transposed(Step._fields, new))


def _drop_steps(
    dialect: Dialect, conn: AnyConnection, edits: Sequence[Edit], *, every_one: bool
) -> None:
    """Those that the edits name, and perhaps every one of their jobs'."""
    for ids in batched([edit.job.id for edit in edits], _MAX_ROWS) if every_one else ():
        conn.execute(dialect.cached(_removal_of_steps, False), {"ids": ids})
    groups = defaultdict(list)
    for job_id, kind, name in [key for edit in edits for key in edit.dropped]:
        groups[job_id, kind].append(name)
    for (job_id, kind), names in groups.items():
        for some in batched(names, _MAX_ROWS):
            params = {"ids": [job_id], "kind": kind, "names": some}
            conn.execute(dialect.cached(_removal_of_steps, True), params)


def _removal_of_steps(dialect: Dialect, by_name: bool) -> sa.Executable:
    names = sa.bindparam("names", expanding=True, type_=sa.String)
    named = [steps.c.kind == when.text("kind"), steps.c.name.in_(names)]
    return dialect.delete_by_id(steps).where(*named if by_name else ())


def insert_rows(dialect: Dialect, conn: AnyConnection, table: sa.Table, rows: ByColumn) -> None:
    """All of them or none."""
    insert = dialect.cached(Dialect.inserter, table, (*rows,), conn.schemas.get(table.name))
    columns = [*rows.values()]
    chunks = _chunks(dialect, columns, _MAX_ROWS)
    if len(columns[0]) == 1 or (len(chunks) == 1 and dialect.atomic_insert):
        insert(conn, columns)
        return
    with conn.transaction():
        for chunk in chunks:
            insert(conn, [values[chunk] for values in columns])


def insert_if_key_unused(dialect: Dialect, conn: Connection, job: Job) -> bool:
    """Where the driver can send the lock with the insert, it costs one round trip."""
    columns = by_column([job])
    _chunks(dialect, [*columns.values()], 1)  # checks its size
    sql, uses_of_key = dialect.cached(_guarded_insert, (*columns,))
    row = [value for [value] in columns.values()] + [job.key] * uses_of_key
    first = dialect.cached(_lock, dialect.placeholder)
    return dialect.send_together(conn, first, _lock_of(job.key or ""), sql, row) == 1


def _guarded_insert(dialect: Dialect, columns: Sequence[str]) -> tuple[str, int]:
    """The statement, and how many times it takes the key after the row."""
    condition = dialect.same_text(sa.column("key"), sa.literal_column("?"))
    same_key, mark = str(condition.compile(dialect.engine)), dialect.placeholder
    states = ", ".join(str(int(state)) for state in NOT_FAILED)
    sql = (
        f"{dialect.insert_into(jobs, columns, None)} SELECT {', '.join([mark] * len(columns))} "
        f"WHERE NOT EXISTS (SELECT 1 FROM {dialect.qualified(jobs)} AS rivals "
        f"WHERE {same_key.replace('?', mark)} "
        f"AND state + 0 IN ({states}))"  # only the index of keys will do
    )
    return sql, same_key.count("?")


def lock(dialect: Dialect, conn: Connection, names: Iterable[str]) -> None:
    """Until the transaction ends. By a write, because Galera sees only writes conflict."""
    rows = "), (".join(map(str, sorted(set(map(_lock_of, names)))))
    conn.send(dialect.follow_indexes + _lock(dialect, rows), [()])


def _lock_of(name: str) -> int:
    return zlib.crc32(name.encode()) % _LOCKS


def _lock(dialect: Dialect, rows: str) -> str:
    return (
        f"INSERT INTO {dialect.qualified(locks)} (id) VALUES ({rows}) "
        f"{dialect.on_conflict} turn = NOT {locks.name}.turn"
    )


def put_and_delete(
    dialect: Dialect, conn: Connection, put: Sequence[Row | Finished | Step], delete: Sequence[Row]
) -> None:
    _insert_steps(dialect, conn, [row for row in put if isinstance(row, Step)])
    insert_records(dialect, conn, [row for row in put if isinstance(row, Finished)])
    for kind, table in SMALL_TABLES.items():
        if keys := [row[0] for row in delete if isinstance(row, kind)]:
            conn.execute(table.delete().where(table.c[0].in_(keys)))
        rows = list({row[0]: row for row in put if isinstance(row, kind)}.values())
        for chunk in _chunks(dialect, [*zip(*rows, strict=True)], _MAX_ROWS) if rows else ():
            upsert = dialect.cached(type(dialect).upsert, table)
            conn.execute(upsert, [row._asdict() for row in rows[chunk]])


def by_shape(edits: Iterable[Edit]) -> Iterable[list[Edit]]:
    """Group the edits that one statement can make. Their values and tokens may differ."""
    groups: dict[object, list[Edit]] = defaultdict(list)
    for edit in edits:
        job, changes = edit.job, edit.changes
        holder = None if job.captured_at is None else job.owner or ""
        written = job.has_steps or job.signals > 0 if changes is None else (job.cancelled, *changes)
        groups[job.state, holder, written].append(edit)
    return groups.values()


def edit_jobs(
    dialect: Dialect, conn: AnyConnection, edits: Sequence[Edit], *, wait: bool
) -> list[str]:
    """Make edits of one shape, as one transaction. Return the ids of the jobs changed."""
    job, names = edits[0].job, None if edits[0].changes is None else tuple(edits[0].changes)
    ids, records = [edit.job.id for edit in edits], [edit.record for edit in edits]
    values = _values(edits, names or ())
    varying = tuple(name for name, column in values.items() if not all_alike(column))
    params: dict[str, Any] = {n: column[0] for n, column in values.items() if n not in varying}
    params |= {"old_state": int(job.state), "me": job.owner or "", "old_cancelled": job.cancelled}

    has_records, has_rows = any(records), names is None and job.has_rows
    has_more = any([edit.inserts or edit.steps or edit.dropped for edit in edits])  # noqa: C419
    # What is sent with the edit is in our character set, which a caller's may not be.
    chains = dialect.chains_writes and not conn.schemas
    moves = chains and has_records and names is None
    adds = chains and has_more and not has_records and all(map(_only_adds_a_step, edits))
    sent: list[Sequence[Any]] = [ids, *values.values()]
    sent += _sizes_of(records, moves=moves) if has_records else ()
    sent += [[edit.steps[0].value if edit.steps else None for edit in edits]] if has_more else ()
    chunks = _chunks(dialect, sent, dialect.max_by_id if varying else _MAX_ROWS)

    changed: list[str] = []
    has_rest = has_rows or (has_records and not moves) or (has_more and not adds)
    with conn.transaction() if has_rest or len(chunks) > 1 else contextlib.nullcontext():
        for chunk in chunks:
            size, given = 0, {**params, "ids": ids[chunk]}
            if varying:
                size, more = dialect.by_id_params(
                    ids[chunk], {n: values[n][chunk] for n in varying}
                )
                given.update(more)
            shape = _Shape(names, job.captured_at is not None, varying, size, wait, has_rows)
            if moves and (kept := list(filter(None, records[chunk]))):
                rows = dialect.cached(_move, shape)(conn, given, kept)
            elif adds:
                new_steps = {edit.job.id: edit.steps[0] for edit in edits[chunk]}
                rows = dialect.cached(_edit_and_add, shape)(conn, given, new_steps)
            else:
                rows = dialect.cached(_edit, shape, wait and len(ids) == 1)(conn, given)
            changed += [row[0] for row in rows]
        if has_rest:
            made = list(map(dict(zip(ids, edits, strict=True)).__getitem__, changed))
            insert_records(dialect, conn, [] if moves else [e.record for e in made if e.record])
            _drop_steps(dialect, conn, made, every_one=has_rows)
            _insert_steps(dialect, conn, [] if adds else [s for edit in made for s in edit.steps])
            insert_jobs(dialect, conn, [new for edit in made for new in edit.inserts])
    return changed


def _values(edits: Sequence[Edit], names: Sequence[str]) -> dict[str, list[Any]]:
    """Each parameter's value for each job."""
    values = {"old_token": [edit.job.token for edit in edits]}
    if "signals" in names:
        values["old_signals"] = [edit.job.signals for edit in edits]
    changes = [edit.changes for edit in edits if edit.changes]
    alike = names and all_alike(changes)
    for name in names:
        column = [changes[0][name]] * len(edits) if alike else [each[name] for each in changes]
        values[f"new_{name}"] = list(map(int, column)) if name == "state" else column
    return values


def _only_adds_a_step(edit: Edit) -> bool:
    return len(edit.steps) == 1 and not (edit.dropped or edit.inserts)


def _sizes_of(records: Sequence[Finished | None], *, moves: bool) -> Iterable[Sequence[Any]]:
    """The columns by which to size records with their edits, so that one is refused unwritten."""
    if moves:
        return (
            [record and record.result for record in records],
            [record and record.arguments for record in records],
            [record and record.errors for record in records],
        )
    blank = (None,) * len(Finished._fields)
    return transposed(Finished._fields, (record or blank for record in records)).values()


class _Shape(NamedTuple):
    names: tuple[str, ...] | None
    """The columns written, or None for a removal."""
    running: bool
    varying: tuple[str, ...]
    """The parameters that differ from job to job."""
    size: int
    wait: bool
    has_rows: bool
    """Whether the jobs that are removed are known to have steps."""


def _change(dialect: Dialect, shape: _Shape) -> Change:
    def value(prefix: str, name: str) -> Expression:
        column, parameter = jobs.c[name], f"{prefix}_{name}"
        if parameter in shape.varying:
            return dialect.by_id(parameter, column, shape.size)
        return sa.bindparam(parameter, type_=column.type)

    held = when.CAPTURED & (sa.func.coalesce(jobs.c.owner, "") == when.ME)
    same_version = sa.and_(
        when.unindexed_state(value("old", "state")),
        jobs.c.token == value("old", "token"),
        held if shape.running else when.WAITING,
    )
    if shape.names is None:
        no_rows = ~jobs.c.has_steps & (jobs.c.signals == when.number(0))
        return Change(
            jobs, same_version if shape.has_rows else same_version & no_rows, wait=shape.wait
        )
    where = same_version & (jobs.c.cancelled == value("old", "cancelled"))
    if "signals" in shape.names:
        where &= jobs.c.signals == value("old", "signals")
    values = {name: value("new", name) for name in shape.names} or {"token": jobs.c.token}
    return Change(jobs, where, values, wait=shape.wait)


def _edit(dialect: Dialect, shape: _Shape, by_count: bool) -> Statement:
    """`by_count` is for one job. Its count of rows tells enough, so even MySQL needs no read."""
    change = _change(dialect, shape)
    if not by_count:
        return dialect.changer(change)
    write = change.write().where(jobs.c.id == when.text("job_id"), change.where)

    def run(conn: AnyConnection, params: Params) -> Rows:
        [job_id] = params["ids"]
        return [(job_id,)] * int(conn.execute(write, {**params, "job_id": job_id}).rowcount)

    return run


def _move(dialect: Dialect, shape: _Shape) -> DeleteInto:
    return dialect.delete_into(_change(dialect, shape), history)


def _edit_and_add(dialect: Dialect, shape: _Shape) -> ChangeAndAdd:
    return dialect.change_and_add(_change(dialect, shape), steps)


def in_ascii(edit: Edit) -> Edit:
    """With its error escaped, for a database whose character set lacks something in it."""

    def escaped(error: str) -> str:
        return error.encode("ascii", "backslashreplace").decode()

    if edit.changes and edit.changes.get("error"):
        edit = replace(edit, changes={**edit.changes, "error": escaped(edit.changes["error"])})
    if edit.record and edit.record.error:
        edit = replace(edit, record=edit.record._replace(error=escaped(edit.record.error)))
    return edit


def _chunks(dialect: Dialect, columns: Sequence[Sequence[object]], most: int) -> list[slice]:
    """Split rows among statements. Raise InvalidJob for one that no statement can carry."""
    full = min(_STATEMENT_BYTES, dialect.max_statement // 9)  # in hex, a character may take 8 bytes
    count, texts = len(columns[0]), _length(itertools.chain.from_iterable(columns))
    if count <= most and texts + count * _ROW_BYTES <= full:
        return [slice(None)]
    chunks, start, used = [], 0, 0
    for index, row in enumerate(zip(*columns, strict=True)):
        size = _ROW_BYTES + _length(row)
        if size > full:
            try:
                dialect.check_size(row)
            except InvalidJob as error:
                error.index = index
                raise
        if used and (used + size > full or index - start == most):
            chunks.append(slice(start, index))
            start, used = index, 0
        used += size
    return [*chunks, slice(start, None)]


def _length(values: Iterable[object]) -> int:
    return sum(map(length_hint, values))
