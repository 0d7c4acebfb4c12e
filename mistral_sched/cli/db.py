"""Create, upgrade and inspect the schema."""

from __future__ import annotations

from argparse import Namespace

from mistral_sched.cli.output import escape
from mistral_sched.cli.parsing import CommandError, Commands
from mistral_sched.cli.target import Target
from mistral_sched.stores.sql import migrate


def register(commands: Commands) -> None:
    group = commands.group("db", __doc__)
    group.add("upgrade", upgrade)
    group.add("current", current)


def upgrade(_: Namespace, target: Target) -> None:
    """Create or upgrade the tables, and print the schema's revision."""
    settings = target.settings
    print(migrate.upgrade(target.url(create=True), settings.legacy_table, settings.store_timeout))


def current(_: Namespace, target: Target) -> None:
    """Print the schema's revision."""
    revision = migrate.current(target.url(), target.settings.store_timeout)
    if revision is None:
        raise CommandError("the store has no scheduler tables; run `mistral-sched db upgrade`")
    print(escape(revision))
