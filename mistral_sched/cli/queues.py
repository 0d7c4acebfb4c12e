"""Pause and resume queues."""

from __future__ import annotations

from argparse import Namespace

from mistral_sched.cli.output import complain
from mistral_sched.cli.parsing import Commands
from mistral_sched.cli.target import Target
from mistral_sched.inspection.members import serving


def register(commands: Commands) -> None:
    group = commands.group("queues", __doc__)
    group.add("pause", pause).add_argument("name", metavar="NAME")
    group.add("resume", resume).add_argument("name", metavar="NAME")


def pause(args: Namespace, target: Target) -> None:
    """Start no more of a queue's jobs, anywhere, until it is resumed. Running jobs finish."""
    members = target.inspector().view().members
    target.scheduler().pause_queue(args.name)
    print("The queue is paused. Jobs that are running will finish.")
    if not serving(members, args.name):  # any name can be paused, even a misspelt one
        complain(f"warning: no live engine serves the queue {args.name}; check the name")


def resume(args: Namespace, target: Target) -> None:
    """Let a paused queue's jobs start again."""
    was_paused = args.name in target.inspector().view().paused
    target.scheduler().resume_queue(args.name)
    print("The queue is resumed." if was_paused else "The queue was not paused.")
