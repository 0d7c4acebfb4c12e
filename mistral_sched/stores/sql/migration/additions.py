"""What a migration may add: things that older engines do not notice.

Adding and removing both look first, so a migration that was cut short can start over.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from mistral_sched.stores.sql.migration.ddl import Ddl
from mistral_sched.stores.sql.schema import TABLE_OPTIONS


class Addition(abc.ABC):
    @abc.abstractmethod
    def add(self, ddl: Ddl) -> None: ...

    @abc.abstractmethod
    def remove(self, ddl: Ddl) -> None: ...


class NewColumn(Addition):
    """A nullable column, which no database rewrites the table for.

    In the jobs' table, a value in it stops a downgrade, unless it is `disposable`.
    """

    def __init__(self, table: str, column: sa.Column[Any], *, disposable: bool = False) -> None:
        if not column.nullable:
            raise ValueError(f"{column.name} must be nullable: older engines do not fill it")
        self.table, self.column, self.disposable = table, column, disposable
        sa.Table(table, sa.MetaData(), column)  # only a table's column can be compiled

    def add(self, ddl: Ddl) -> None:
        if not ddl.has_column(self.table, self.column.name):
            definition = ddl.compile(sa.schema.CreateColumn(self.column))
            ddl.run_briefly(f"ALTER TABLE {ddl.qualified(self.table)} ADD COLUMN {definition}")

    def remove(self, ddl: Ddl) -> None:
        if ddl.has_column(self.table, self.column.name):
            name = ddl.quote(self.column.name)
            ddl.run_briefly(f"ALTER TABLE {ddl.qualified(self.table)} DROP COLUMN {name}")


class ByteOrder(Addition):
    """Sorts a column by its bytes, as only PostgreSQL does not already. It must have no index."""

    def __init__(self, table: str, column: str, length: int) -> None:
        self.table, self.column, self.length = table, column, length

    def add(self, ddl: Ddl) -> None:
        self._collate(ddl, "C")

    def remove(self, ddl: Ddl) -> None:
        self._collate(ddl, "default")

    def _collate(self, ddl: Ddl, collation: str) -> None:
        # This changes the catalogue, and no row.
        if ddl.on_postgresql and ddl.collation(self.table, self.column) != collation:
            change = f'ALTER {self.column} TYPE VARCHAR({self.length}) COLLATE "{collation}"'
            ddl.run_briefly(f"ALTER TABLE {ddl.qualified(self.table)} {change}")


class NewTable(Addition):
    """A table and its indexes.

    A row that matches the SQL condition `kept` stops a downgrade.
    """

    def __init__(
        self,
        name: str,
        *parts: sa.schema.SchemaItem,
        indexes: Sequence[NewIndex] = (),
        kept: str = "1 = 1",
    ) -> None:
        self.table = sa.Table(name, sa.MetaData(), *parts, **TABLE_OPTIONS)
        self.indexes, self.kept = indexes, kept

    def add(self, ddl: Ddl) -> None:
        # It has no writers yet, and a concurrent build would wait for every older snapshot.
        with ddl.transaction():
            if not ddl.has_table(self.table.name):
                ddl.run(ddl.compile(sa.schema.CreateTable(in_schema(self.table, ddl))))
            for index in self.indexes:
                index.add(ddl)

    def remove(self, ddl: Ddl) -> None:
        if ddl.has_table(self.table.name):
            ddl.run_briefly(f"DROP TABLE {ddl.qualified(self.table.name)}")


class NewIndex(Addition):
    """An index, built while writers go on. MySQL has no partial ones.

    So it goes without one, or with `or_whole` has a whole one instead.
    """

    def __init__(
        self, table: str, name: str, *columns: str, where: str | None = None, or_whole: bool = False
    ) -> None:
        self.table, self.name, self.columns, self.where = table, name, columns, where
        self.or_whole = or_whole

    def add(self, ddl: Ddl) -> None:
        if self.where and ddl.on_mysql and not self.or_whole:
            return
        if ddl.is_invalid(self.name):
            self.remove(ddl)
        if ddl.has_index(self.table, self.name):
            return
        columns = ", ".join(map(ddl.quote, self.columns))
        statement = f"CREATE {_index(ddl)} {self.name} ON {ddl.qualified(self.table)} ({columns})"
        if ddl.on_mysql:
            statement += " ALGORITHM=INPLACE LOCK=NONE"
        elif self.where:
            statement += f" WHERE {self.where}"
        ddl.run(statement)

    def remove(self, ddl: Ddl) -> None:
        if ddl.has_index(self.table, self.name) or ddl.is_invalid(self.name):
            of_table = f" ON {ddl.qualified(self.table)}" if ddl.on_mysql else ""
            ddl.run(f"DROP {_index(ddl)} {ddl.qualified(self.name)}{of_table}")


def in_schema(table: sa.Table, ddl: Ddl) -> sa.Table:
    return table.to_metadata(sa.MetaData(), schema=ddl.schema) if ddl.schema else table


def _index(ddl: Ddl) -> str:
    return "INDEX CONCURRENTLY" if ddl.on_postgresql and not ddl.in_transaction else "INDEX"
