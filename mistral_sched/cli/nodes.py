"""The engines and workers."""

from __future__ import annotations

from argparse import Namespace

from mistral_sched.cli.output import print_json
from mistral_sched.cli.parsing import Commands, add_json
from mistral_sched.cli.status import print_members
from mistral_sched.cli.target import Target


def register(commands: Commands) -> None:
    add_json(commands.add("nodes", list_nodes))


def list_nodes(args: Namespace, target: Target) -> None:
    """List the engines and workers, with the work that each has done since it started."""
    view = target.inspector().view()
    if args.json:
        print_json({"nodes": view.members, "lost": view.lost})
    else:
        print_members([*view.members, *view.lost])
