"""List the engines and workers."""

from __future__ import annotations

import json
from argparse import Namespace
from typing import Any

from mistral_sched.cli.output import print_table
from mistral_sched.cli.parsing import Commands
from mistral_sched.cli.target import Target
from mistral_sched.records import Node

_COUNTS = ("running", "done", "failed")
_HEADINGS = ("ID", "NAME", "ROLE", "STATE", "QUEUES", "SEEN", *map(str.upper, _COUNTS))


def register(commands: Commands) -> None:
    commands.add("nodes", list_nodes)


def list_nodes(_: Namespace, target: Target) -> None:
    """List the engines and workers, with the work that each has done since it started."""
    store = target.store()
    nodes = sorted(store.registry.nodes(), key=lambda node: (node.role, node.name, node.id))
    store.clock.sync(0)
    now, timeout = store.clock.latest(), target.settings.engine_timeout
    print_table(_HEADINGS, [_row(node, max(now - node.heartbeat_at, 0), timeout) for node in nodes])


def _row(node: Node, silence: float, timeout: float) -> list[object]:
    state = "silent" if silence > timeout else "stopping" if node.stopping else "live"
    queues, seen, report = ",".join(node.queues), f"{silence:.0f}s ago", _report(node)
    return [node.id, node.name, node.role, state, queues, seen, *map(report.get, _COUNTS)]


def _report(node: Node) -> dict[str, Any]:
    try:
        return dict(json.loads(node.report or "{}"))
    except (ValueError, TypeError):
        return {}
