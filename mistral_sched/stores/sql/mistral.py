"""Moves jobs between our table and those of OpenStack Mistral's own two schedulers.

A move deletes and inserts in one transaction, so a job is always in exactly one table.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from mistral_sched.config.options import MISTRAL_LEGACY_TABLE
from mistral_sched.config.settings import Settings
from mistral_sched.errors import SchemaError
from mistral_sched.stores.sql import conditions as when
from mistral_sched.stores.sql import migrate
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.dialects.base import Change, Expression
from mistral_sched.stores.sql.legacy import text_limits
from mistral_sched.stores.sql.pool import Link
from mistral_sched.stores.sql.queries import naive_utc
from mistral_sched.stores.sql.schema import jobs, legacy_table, nodes

_CALL = ("key", "func_name", "factory_name", "arguments", "serializers", "context")
_NEVER_NULL = ("arguments", "context")  # Mistral reads both as dicts

_scheduled_jobs = sa.Table(
    "scheduled_jobs_v2",
    sa.MetaData(),
    sa.Column("id", sa.Text),
    sa.Column("key", sa.Text),
    sa.Column("func_name", sa.Text),
    sa.Column("target_factory_func_name", sa.Text),
    sa.Column("func_args", sa.Text),
    sa.Column("func_arg_serializers", sa.Text),
    sa.Column("auth_ctx", sa.Text),
    sa.Column("execute_at", sa.DateTime),
    sa.Column("captured_at", sa.DateTime),
    sa.Column("created_at", sa.DateTime),
    sa.Column("run_after", sa.Integer),
)


class _Layout(NamedTuple):
    table: sa.Table
    due: str
    call: Sequence[str]
    """Its names for the columns in `_CALL`."""
    waiting: Callable[[int], Mapping[str, Any]]
    """Its other columns, for a job that is due in so many seconds."""


LAYOUTS = {
    "default": _Layout(
        _scheduled_jobs,
        "execute_at",
        (
            "key",
            "func_name",
            "target_factory_func_name",
            "func_args",
            "func_arg_serializers",
            "auth_ctx",
        ),
        lambda delay: {"run_after": min(delay, 2**31 - 1)},
    ),
    "legacy": _Layout(
        legacy_table(MISTRAL_LEGACY_TABLE),
        "execution_time",
        (
            "key",
            "target_method_name",
            "factory_method_path",
            "method_arguments",
            "serializers",
            "auth_context",
        ),
        lambda _: {"processing": False},
    ),
}


class MistralTables:
    def __init__(self, connection: str | sa.Engine, settings: Settings) -> None:
        self._db = db = Database(connection, settings.store_timeout, schema=settings.schema)
        self._settings = settings
        self._layouts = {
            name: layout._replace(table=db.dialect.placed(layout.table))
            for name, layout in LAYOUTS.items()
        }
        calls = legacy_table(settings.legacy_table)
        db.before_first_use = lambda link: migrate.ensure_current(link, db.dialect, calls)

    def close(self) -> None:
        self._db.close()

    def has_jobs(self) -> bool:
        """Whether the table of Mistral's default scheduler holds any."""
        statement = sa.select(self._layouts["default"].table.c.id).limit(1)
        return bool(self._db.for_engine(lambda link: link.rows(statement)))

    def take_over(self) -> int:
        """Move a batch of jobs from that table to ours, with no owner, and return how many."""
        db, settings, layout = self._db, self._settings, self._layouts["default"]
        theirs = layout.table.c
        due, captured = db.dialect.epoch(theirs.execute_at), db.dialect.epoch(theirs.captured_at)
        # A live Mistral engine goes on reporting an immediate job as waiting until it gets to it.
        # Were we to run the job meanwhile, that stale answer could hang a join.
        waiting = theirs.captured_at.is_(None) & (
            (theirs.run_after > 0) | (due < db.now - settings.engine_timeout)
        )
        # Mistral's own rule, and no sooner: it does not renew its captures.
        expired = (captured <= db.now - settings.captured_job_timeout) & (
            due < db.now - settings.pickup_job_after
        )
        fields = [due, *(theirs[name] for name in layout.call)]
        return self._move(
            Change(layout.table, waiting | expired, returning=fields, order_by=[theirs.execute_at]),
            jobs,
            lambda run_at, call: {"run_at": run_at, **dict(zip(_CALL, call, strict=True))},
        )

    def hand_back(self, scheduler_type: str) -> int:
        """Move to one of Mistral's schedulers every job that fits its table and has not failed.

        No engine of ours may be live: a captured job is taken to have lost its engine.
        """
        db, layout = self._db, self._layouts[scheduler_type]
        limits = db.for_caller(lambda link: _limits(link, layout.table.name))
        fits = (
            sa.func.coalesce(sa.func.char_length(jobs.c[ours]), 0) <= limits[name]
            for ours, name in zip(_CALL, layout.call, strict=True)
            if name in limits
        )
        plain = jobs.c.controls.is_(None) & ~jobs.c.cancelled
        call = [sa.func.coalesce(jobs.c[n], "{}") if n in _NEVER_NULL else jobs.c[n] for n in _CALL]
        change = Change(
            jobs,
            sa.and_(when.LIVE, plain, ~sa.exists().where(self._is_live()), *fits),
            returning=[jobs.c.run_at, *call],
            order_by=[jobs.c.run_at],
        )
        db.clock.sync(math.inf)
        now = math.floor(db.clock.earliest())

        def row(run_at: float, call: Sequence[Any]) -> Mapping[str, Any]:
            due = math.ceil(run_at)  # Mistral keeps whole seconds
            return {
                layout.due: naive_utc(due),
                "created_at": naive_utc(now),
                **layout.waiting(max(due - now, 0)),
                **dict(zip(layout.call, call, strict=True)),
            }

        total = 0
        while moved := self._move(change, layout.table, row):
            total += moved
        return total

    def live_engines(self) -> list[str]:
        """The names of our engines that still have a heartbeat."""
        statement = sa.select(nodes.c.name).where(self._is_live()).order_by(nodes.c.name)
        return [name for (name,) in self._db.for_caller(lambda link: link.rows(statement))]

    def count_left(self) -> tuple[int, int]:
        """How many jobs in our table have not failed, and how many have."""
        statement = sa.select(sa.func.count(sa.case((when.FAILED, 1))), sa.func.count(jobs.c.id))
        failed, total = self._db.for_caller(lambda link: link.rows(statement))[0]
        return total - failed, failed

    def _is_live(self) -> Expression:
        return nodes.c.heartbeat_at >= self._db.now - self._settings.engine_timeout

    def _move(
        self,
        change: Change,
        target: sa.Table,
        row: Callable[[float, Sequence[Any]], Mapping[str, Any]],
    ) -> int:
        remove = self._db.dialect.changer(change)

        def work(link: Link) -> int:
            with link.transaction():
                found = remove(link, {"limit": self._settings.batch_size})
                if rows := [{"id": id_, **row(run_at, call)} for id_, run_at, *call in found]:
                    link.execute(target.insert(), rows)
            return len(rows)

        return self._db.for_engine(work)


def _limits(link: Link, table: str) -> dict[str, int]:
    try:
        with link.bounded():
            columns = sa.inspect(link.connection).get_columns(table)
    except sa.exc.NoSuchTableError:
        raise SchemaError(f"there is no table {table}; name Mistral's own database") from None
    return text_limits({column["name"]: column["type"] for column in columns})
