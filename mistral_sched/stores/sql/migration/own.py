"""Migrates on a connection of our own, so that engines can go on working meanwhile."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.dialects.base import Dialect
from mistral_sched.stores.sql.migration import retries
from mistral_sched.stores.sql.migration.ddl import Ddl
from mistral_sched.stores.sql.pool import Link

T = TypeVar("T")


def run(db: Database, work: Callable[[Ddl], T], database: str | None = None) -> T:
    """Do the work under the migration lock, then close `db`. `database` is MySQL's to `USE`."""
    dialect = db.dialect

    def attempt(link: Link) -> T:
        if database is not None:
            link.execute(f"USE {dialect.engine.dialect.identifier_preparer.quote(database)}")
        with retries.busy_if(dialect.is_migration_conflict), locked(link, dialect) as ddl:
            return work(ddl)

    with contextlib.closing(db):
        return retries.patiently(lambda: db.outside_transaction(attempt), dialect.location)


@contextlib.contextmanager
def locked(link: Link, dialect: Dialect) -> Iterator[Ddl]:
    # Another process's upgrade, or ours, may take any time.
    timeout, link.timeout = link.timeout, math.inf
    with dialect.migration_lock(link):
        # An embedded database's lock is a transaction.
        ddl = Ddl(
            dialect.engine.dialect, link.connection, dialect.schema, in_transaction=dialect.embedded
        )
        if ddl.on_mysql:
            ddl.limit_lock_waits()
        yield ddl
    link.timeout = timeout
