"""The scripts, and the database's note of the last one that ran."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from mistral_sched.errors import ConfigError, SchemaError
from mistral_sched.stores.sql.migration.additions import NewTable
from mistral_sched.stores.sql.migration.ddl import Ddl
from mistral_sched.stores.sql.schema import REVISION, VERSION_TABLE

FIRST = "0001"

Script = Any
"""A module of `migrations/versions/`. `script.py.mako` shows what those after the first hold."""


class Stamp(NamedTuple):
    revision: str | None
    """None if there are no tables."""
    compatible_from: str | None = None
    """The oldest revision whose engines may start on this one."""

    def refuse_if_too_new(self, location: str) -> None:
        admits_us = self.compatible_from is not None and self.compatible_from <= REVISION
        if self.revision is not None and self.revision > REVISION and not admits_us:
            raise SchemaError(
                f"{location} has schema {self.revision}, newer than this version's "
                f"{REVISION}; upgrade the mistral-sched package"
            )


def load_scripts() -> list[Script]:
    """Oldest first. Each call gets its own copies, and imports nothing from their package."""
    package: Any = importlib.util.find_spec("mistral_sched.migrations")
    scripts = []
    for path in sorted(Path(package.origin).with_name("versions").glob("[0-9]*.py")):
        spec: Any = importlib.util.spec_from_file_location(path.stem, path)
        scripts.append(importlib.util.module_from_spec(spec))
        spec.loader.exec_module(scripts[-1])
    return scripts


def check_known(revision: object) -> None:
    known = [script.revision for script in load_scripts()]
    if revision not in known:
        raise ConfigError(f"there is no revision {revision!r}; use one of {', '.join(known)}")


def read_stamp(ddl: Ddl) -> Stamp:
    if ddl.connection is None or not ddl.has_table(VERSION_TABLE):
        return Stamp(None)
    # Every column, because the first revision has only one.
    rows = ddl.connection.exec_driver_sql(f"SELECT * FROM {ddl.qualified(VERSION_TABLE)}")
    row = rows.mappings().first()
    return Stamp(row["version_num"], row.get("compatible_from")) if row else Stamp(None)


def write_first_stamp(ddl: Ddl) -> None:
    """In a table like Alembic's, which is what the first release reads."""
    key = sa.PrimaryKeyConstraint("version_num", name=f"{VERSION_TABLE}_pkc")
    NewTable(VERSION_TABLE, sa.Column("version_num", sa.String(32), nullable=False), key).add(ddl)
    table = ddl.qualified(VERSION_TABLE)
    # Galera has no migration lock, so another upgrade may have got here first.
    ddl.run(
        f"INSERT INTO {table} (version_num) SELECT '{FIRST}' FROM (SELECT 1) AS one "
        f"WHERE NOT EXISTS (SELECT 1 FROM {table})"
    )


def move_stamp(ddl: Ddl, old: str, new: Script) -> None:
    oldest = getattr(new, "compatible_from", None)
    admitted = "NULL" if oldest is None else f"'{oldest}'"
    ddl.run(
        f"UPDATE {ddl.qualified(VERSION_TABLE)} SET version_num = '{new.revision}', "
        f"compatible_from = {admitted} WHERE version_num = '{old}'"
    )
