"""Create, upgrade and inspect the schema."""

from __future__ import annotations

from argparse import Namespace

from mistral_sched.cli.output import escape
from mistral_sched.cli.parsing import CommandError, Commands
from mistral_sched.cli.target import Target
from mistral_sched.stores import store_class


def register(commands: Commands) -> None:
    group = commands.group("db", __doc__)
    group.add("upgrade", upgrade)
    group.add("current", current)


def upgrade(_: Namespace, target: Target) -> None:
    """Create or upgrade the tables, and print the schema's revision."""
    url = target.url(create=True)
    print(store_class(url).upgrade(url, target.settings))


def current(_: Namespace, target: Target) -> None:
    """Print the schema's revision."""
    url = target.url()
    revision = store_class(url).revision(url, target.settings)
    if revision is None:
        raise CommandError("the store has no scheduler tables; run `mistral-sched db upgrade`")
    print(escape(revision))
