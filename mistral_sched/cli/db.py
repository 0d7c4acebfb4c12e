"""Create, upgrade and inspect the schema, and copy jobs to another store."""

from __future__ import annotations

import sys
import time
from argparse import Namespace

from mistral_sched.cli.output import CommandError, escape, print_fields, print_json
from mistral_sched.cli.parsing import Commands, add_json
from mistral_sched.cli.target import Target
from mistral_sched.stores import copying, open_store, store_class


def register(commands: Commands) -> None:
    group = commands.group("db", __doc__)
    group.add("upgrade", upgrade)
    add_json(group.add("current", current))
    group.add("copy", copy).add_argument(
        "--to", required=True, metavar="URL", help="the other store; its schema is created"
    )


def upgrade(_: Namespace, target: Target) -> None:
    """Create or upgrade the tables, and print the schema's revision."""
    url = target.url(create=True)
    print(store_class(url).upgrade(url, target.settings))


def current(args: Namespace, target: Target) -> None:
    """Print the schema's revision."""
    url = target.url()
    revision = store_class(url).revision(url, target.settings)
    if revision is None:
        raise CommandError("the store has no scheduler tables; run `mistral-sched db upgrade`")
    if args.json:
        print_json({"revision": revision})
    else:
        print(escape(revision))


def copy(args: Namespace, target: Target) -> None:
    """Copy a stopped cluster's jobs and schedules to another store. It is safe to repeat."""
    if args.to == target.url():
        raise CommandError("--to names the store that is being copied; give another")
    source, shown_at = target.store(), 0.0
    source.registry.nodes()  # if it is unusable, create nothing

    def progress(count: int) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= 1:
            shown_at = time.monotonic()
            print(f"Copied {count:,} so far...", file=sys.stderr)

    store_class(args.to).upgrade(args.to, target.settings)
    copied = copying.copy(source, open_store(args.to, target.settings), target.settings, progress)
    print_fields(
        {
            "jobs": copied.jobs,
            "schedules": copied.schedules,
            "added": copied.added,
            "there already": copied.jobs + copied.schedules - copied.added,
        }
    )
    print("Checked: the target has each of them, unchanged. The source keeps them too.")
