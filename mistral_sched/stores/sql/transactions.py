"""Reaches the store's own tables through a caller's transaction, or refuses the transaction."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sqlalchemy as sa

from mistral_sched.errors import ConfigError
from mistral_sched.records import Edit, Job
from mistral_sched.stores import uncommitted
from mistral_sched.stores.base import Transaction
from mistral_sched.stores.sql.adapters import Adapter, CommitWatcher, adapter_for
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.pool import Connection, Params, Rewrite, Rows
from mistral_sched.stores.sql.schema import jobs


class Joined(NamedTuple):
    """A caller's transaction, on which statements about one table run as on our own connection."""

    adapter: Adapter
    table: sa.Table
    schemas: Mapping[str, str]
    """For each table, the schema that holds it."""
    prepare: Callable[[Any], sa.Executable] = lambda statement: statement

    def execute(self, statement: sa.Executable, params: Params | None = None) -> Any:
        """Name the table's schema, so that no search path or default database can mislead."""
        schema = self.schemas.get(self.table.name)
        named = {None: schema, self.table.schema: schema} if schema else {}
        return self.adapter.execute(self.prepare(statement), params, named)

    def tuples(
        self, statement: sa.Executable, params: Params | None = None, rewrite: Rewrite | None = None
    ) -> Rows:
        return [tuple(row) for row in self.execute(statement, params).fetchall()]

    def send(self, sql: str, rows: Sequence[Sequence[Any]]) -> object:
        return self.adapter.send(sql, rows)

    def transaction(self) -> contextlib.AbstractContextManager[None]:
        return self.adapter.together()


@dataclass
class Written:
    """What a transaction has done here, including what a savepoint has undone."""

    inserted: list[Job] = field(default_factory=list)
    edited: set[str] = field(default_factory=set)
    """The ids of the jobs that it has tried to edit."""


class Transactions:
    def __init__(self, db: Database, tables: Sequence[sa.Table]) -> None:
        self.commits = CommitWatcher()
        self._db = db
        self._tables = tables
        self._schemas: Mapping[str, str] = {}
        self._identity: Hashable | None = None
        self._checked: set[Hashable] = set()
        self._info_key = object()
        self._written: weakref.WeakKeyDictionary[Any, Written] = weakref.WeakKeyDictionary()
        self._ending: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def adapt(self, tx: Transaction) -> Adapter:
        dialect = self._db.dialect
        adapter = tx if isinstance(tx, Adapter) else adapter_for(tx, dialect, self.commits)
        if (backend := adapter.url.get_backend_name()) not in dialect.names:
            raise self._elsewhere(backend)
        return adapter

    def join(self, tx: Transaction, table: sa.Table, *, latest: bool = False) -> Joined:
        """With `latest`, statements reach rows as they are now, and not as in its snapshot.

        A connection is checked once for each address, so a job pays no statement for that.
        """
        adapter, dialect = self.adapt(tx), self._db.dialect
        if (schemas := adapter.info.get(self._info_key)) is None:
            schemas = adapter.info[self._info_key] = self._check(adapter)
        if latest:
            dialect.catch_up(Joined(adapter, table, schemas), self._db.for_caller)
        prepare = functools.partial(dialect.in_callers_transaction, latest)
        return Joined(adapter, table, schemas, prepare)

    def note_inserted(self, adapter: Adapter, new: Sequence[Job]) -> None:
        if (transaction := adapter.current()) is not None:
            uncommitted.note(transaction, adapter.session)
            self._written.setdefault(transaction, Written()).inserted += new

    def change(
        self,
        tx: Transaction,
        table: sa.Table,
        edits: Sequence[Edit],
        write: Callable[[Joined], set[str]],
    ) -> set[str]:
        """Have `write` make the edits, and remember them. Both return the ids of those made."""
        joined = self.join(tx, table, latest=True)
        changed = write(joined)
        if (transaction := joined.adapter.current()) is not None:
            written = self._written.setdefault(transaction, Written())
            written.edited.update(edit.job.id for edit in edits)
            for edit in (edit for edit in edits if edit.job.id in changed):
                uncommitted.note(transaction, joined.adapter.session)
                written.inserted += edit.inserts
                if edit.job.running and (edit.changes is None or "captured_at" in edit.changes):
                    self._ending[edit.job.id] = transaction
        return changed

    def written(self, tx: Transaction) -> Written:
        transaction = self.adapt(tx).current() if self._written else None
        return Written() if transaction is None else self._written.get(transaction, Written())

    def is_ending(self, job_id: str) -> bool:
        """Whether an open transaction has completed this running job, or a step of it."""
        return bool(getattr(self._ending.get(job_id), "is_active", False))

    def inspect(self, conn: Connection) -> None:
        """Learn where the store's tables are, and on which server."""
        dialect = self._db.dialect
        self._schemas = {table.name: dialect.schema_of(conn, table) for table in self._tables}
        self._identity = next(iter(dialect.databases(conn, self._schemas)))

    def _check(self, adapter: Adapter) -> Mapping[str, str]:
        db, dialect = self._db, self._db.dialect
        if self._identity is None:
            db.for_caller(self.inspect)
        address = dialect.address(adapter.raw, adapter.url)
        if address in dialect.own_addresses or address in self._checked:
            return self._schemas
        theirs = dialect.databases(Joined(adapter, jobs, {}), self._schemas)
        if self._identity not in theirs:
            db.for_caller(self.inspect)  # a failover or a restart may have changed ours
        if self._identity not in theirs:
            raise self._elsewhere(adapter.url.set(query={}).render_as_string())
        if address is not None:
            self._checked.add(address)
        alias = theirs[self._identity]
        return dict.fromkeys(self._schemas, alias) if alias else self._schemas

    def _elsewhere(self, where: str) -> ConfigError:
        return ConfigError(
            f"the session is on {where} and the jobs are in {self._db.dialect.location}; they must "
            "share one database. Pass a session on that one, or none"
        )
