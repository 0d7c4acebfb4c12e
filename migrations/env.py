"""Has Alembic run the revisions, on a connection or into a script.

Alembic's `op` and `context` are global, and a host's own script may be using them. So they are left
alone, and each revision gets its `op` as an argument.
"""

from __future__ import annotations

import functools
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext, RevisionStep
from alembic.script import ScriptDirectory

from mistral_sched.config.settings import Settings
from mistral_sched.errors import ConfigError, SchemaError
from mistral_sched.legacy.table import DEFAULT_LEGACY_TABLE
from mistral_sched.stores.migrations import REVISION, refuse_if_live
from mistral_sched.stores.sql.dialects import sqlite_file
from mistral_sched.stores.sql.migrate import read_revision, usable_revision
from mistral_sched.stores.sql.schema import MISTRAL_TABLES, VERSION_TABLE

from . import locks, losses, steps

_NOW = {
    "postgresql": "date_part('epoch', clock_timestamp())",
    "mysql": "UNIX_TIMESTAMP()",
    "sqlite": "strftime('%s', 'now')",
}


def upgrade(connection: sa.Connection, location: str, settings: Settings, to: str) -> str:
    """Return the revision reached. A schema that is past `to` already is left alone."""
    _check_known(to)

    def work() -> str:
        since = usable_revision(connection, location, settings.schema)
        op = Operations(_context(connection))
        if (since == "0003" and steps.has(op, "scheduled_jobs", "status")) or (
            since == "0002" and steps.lacks(op, "scheduler_history")
        ):
            raise _cut_short(location, "downgrade")
        if since is None or since < to:
            if since is not None:
                _check_known(since)
                _refuse_live_nodes(op, location, settings)
            if steps.database(op) == "sqlite":
                sqlite_file.make_private(connection)
            _create_schema(op, settings.schema)
            _context(connection, fn=lambda *_: _path(since, to)).run_migrations(op=op)
        _create_renamed_legacy_table(op, settings)
        return max(since or to, to)

    return locks.run_alone(connection, location, settings.schema, work)


def downgrade(connection: sa.Connection, location: str, settings: Settings, to: str | None) -> str:
    target = str(_scripts().get_revision(REVISION).down_revision) if to is None else to
    _check_known(target)

    def work() -> str:
        since, _ = read_revision(connection, settings.schema)
        if since is None:
            raise SchemaError(f"{location} has no scheduler tables; check the connection")
        if since > REVISION:
            raise SchemaError(
                f"{location} has schema {since}, which this version cannot undo; run "
                "`mistral-sched db downgrade` from the version that made it"
            )
        if since < target:
            raise SchemaError(
                f"{location} has schema {since}, older than {target}; "
                "use `mistral-sched db upgrade`"
            )
        op = Operations(_context(connection))
        if since == "0002" and steps.has(op, "scheduled_jobs", "state"):
            raise _cut_short(location, "upgrade")
        if since > target:
            _refuse_live_nodes(op, location, settings)
            losses.refuse_any(connection, target)
            _context(connection, fn=lambda *_: _path(since, target)).run_migrations(op=op)
        return target

    return locks.run_alone(connection, location, settings.schema, work)


def upgrade_sql(dialect: str, settings: Settings, since: str | None) -> list[str]:
    if since is not None:
        _check_known(since)
    if since == REVISION:
        return []
    written: list[str] = []
    options: dict[str, Any] = {
        "as_sql": True,
        "output_buffer": SimpleNamespace(write=written.append, flush=lambda: None),
        "transactional_ddl": dialect in ("postgresql", "sqlite"),
        "version_table": VERSION_TABLE,
        "starting_rev": since,
        "fn": lambda *_: _path(since, REVISION),
    }
    named = {"paramstyle": "named"}  # any other style doubles each %
    context = MigrationContext.configure(dialect_name=dialect, dialect_opts=named, opts=options)
    op = Operations(context)
    with context.begin_transaction():
        for statement in locks.settings_sql(context.dialect, settings.schema):
            steps.run(op, statement)
        if since is None:
            _create_schema(op, settings.schema)
        else:
            why = "/* This fails with a duplicate key while an engine or a worker is live. */"
            steps.run(op, f"{why}\nINSERT INTO scheduler_nodes SELECT * {_live(op, settings)}")
        context.run_migrations(op=op)
        if since is None:
            _create_renamed_legacy_table(op, settings)
    return [text.rstrip().removesuffix(";") for text in written if not text.startswith("--")]


@functools.cache
def _scripts() -> ScriptDirectory:
    scripts = ScriptDirectory(str(Path(__file__).parent))
    scripts.get_heads()  # loads them, before another thread can see the directory
    return scripts


def _check_known(revision: object) -> None:
    known = sorted(script.revision for script in _scripts().walk_revisions())
    if revision not in known:
        raise ConfigError(f"there is no revision {revision!r}; use one of {', '.join(known)}")


def _cut_short(location: str, command: str) -> SchemaError:
    """Only on MySQL, where what was done stays done."""
    return SchemaError(
        f"`mistral-sched db {command}` was cut short on {location}; run it again first"
    )


def _context(connection: sa.Connection, **options: Any) -> MigrationContext:
    return MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE, **options})


def _path(since: str | None, to: str) -> list[RevisionStep]:
    is_upgrade = since is None or since < to
    newest_first = _scripts().iterate_revisions(*((to, since) if is_upgrade else (since, to)))
    path = [RevisionStep(_scripts().revision_map, script, is_upgrade) for script in newest_first]
    return path[::-1] if is_upgrade else path


def _create_schema(op: Operations, schema: str | None) -> None:
    # IF NOT EXISTS alone needs the right to create schemas, even when there is nothing to do.
    if schema and (op.get_context().as_sql or not sa.inspect(op.get_bind()).has_schema(schema)):
        op.execute(sa.schema.CreateSchema(schema, if_not_exists=True))


def _create_renamed_legacy_table(op: Operations, settings: Settings) -> None:
    """Mistral's own migrations would trip over a table of ours with one of its names."""
    if settings.legacy_table not in (DEFAULT_LEGACY_TABLE, *MISTRAL_TABLES):
        steps.create_legacy_table(op, settings.legacy_table)


def _refuse_live_nodes(op: Operations, location: str, settings: Settings) -> None:
    live = op.get_bind().execute(sa.text(f"SELECT role, name {_live(op, settings)}"))
    refuse_if_live(location, [(role, name) for role, name in live])


def _live(op: Operations, settings: Settings) -> str:
    age = f"abs({_NOW[steps.database(op)]} - heartbeat_at)"
    return f"FROM scheduler_nodes WHERE {age} < {settings.engine_timeout}"
