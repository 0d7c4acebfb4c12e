"""Engines and workers, and what each last said of its work."""

from __future__ import annotations

import collections
import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mistral_sched.inspection.words import counted, duration
from mistral_sched.records import Node
from mistral_sched.stores.lost_nodes import MAX_JOBS, LostNode

_ID_DIGITS = 6


@dataclass(frozen=True)
class Lateness:
    """Seconds from when recent jobs were due to when they started."""

    median: float
    max: float


@dataclass(frozen=True)
class Pod:
    job: str
    name: str | None
    """None while it cannot be created."""
    phase: str
    reason: str | None

    def describe(self) -> str:
        state = f"{self.name} is {self.phase}" if self.name else "cannot be created"
        return f"{state}: {self.reason}" if self.reason else state


@dataclass(frozen=True)
class Member:
    id: str
    name: str
    label: str
    """Its name and, if another has that name too, the end of its id."""
    role: str
    state: Literal["live", "stopping", "silent", "lost"]
    queues: tuple[str, ...]
    uptime: float
    heartbeat_age: float
    running: float | None
    done: float | None
    failed: float | None
    rate: float | None
    """Jobs ended per second. Like `running` and `lateness`, it is None for a silent node."""
    lateness: Lateness | None
    stalled: tuple[str, ...] = ()
    """The queues in which every worker is held by a job that has timed out."""
    executors: dict[str, str] = field(default_factory=dict)
    """By queue. An earlier version does not report them."""
    pods: tuple[Pod, ...] = ()
    """Up to 100 for each queue, those in trouble first."""
    troubles: tuple[str, ...] = ()
    moved: dict[str, str] = field(default_factory=dict)
    """The jobs that a lost node was running: the function of each, by id."""


def read_members(
    nodes: Sequence[Node], lost: Sequence[LostNode], now: float, timeout: float
) -> list[Member]:
    """The registered nodes by role and name, and then the lost ones."""
    members = [read_member(node, now, timeout) for node in nodes]
    members.sort(key=lambda member: (member.role, member.name, member.id))
    members += [
        replace(read_member(each.node, now, timeout), state="lost", moved=each.jobs)
        for each in lost
    ]
    names = collections.Counter(member.name for member in members)
    return [replace(m, label=label(m.name, m.id)) if names[m.name] > 1 else m for m in members]


def label(name: str, node_id: str | None) -> str:
    """A name that no other node has."""
    return f"{name}#{node_id[-_ID_DIGITS:]}" if node_id else name


def read_member(node: Node, now: float, timeout: float) -> Member:
    age = max(now - node.heartbeat_at, 0)
    report: object = None
    with contextlib.suppress(ValueError):  # the node may run another version
        report = json.loads(node.report or "{}")
    recent = report if age <= timeout else None
    median, worst = (_number(recent, "lateness", name) for name in ("median", "max"))
    return Member(
        id=node.id,
        name=node.name,
        label=node.name,
        role=node.role,
        state="silent" if age > timeout else "stopping" if node.stopping else "live",
        queues=tuple(node.queues),
        uptime=round(max(now - node.started_at, 0), 3),
        heartbeat_age=round(age, 3),
        running=_number(recent, "running"),
        done=_number(report, "done"),
        failed=_number(report, "failed"),
        rate=_number(recent, "rate"),
        lateness=None if median is None or worst is None else Lateness(median, worst),
        stalled=tuple(q for n, q in enumerate(node.queues) if n in _list(recent, "stalled")),
        pods=tuple(Pod(*r) for r in _list(recent, "pods") if isinstance(r, list) and len(r) == 4),
        troubles=tuple(map(str, _list(recent, "troubles"))),
        executors=dict(zip(node.queues, map(str, _list(report, "executors")), strict=False)),
    )


def serving(members: list[Member], queue: str, role: str = "engine") -> list[Member]:
    return [m for m in members if m.role == role and m.state == "live" and queue in m.queues]


def describe_stall(member: Member) -> str:
    return (
        f"Every worker for {', '.join(member.stalled)} on {member.label} is stuck in a job that "
        f"has timed out. Restart that {member.role}."
    )


def describe_loss(member: Member) -> str:
    text = f"The {member.role} {member.label} was lost {duration(member.heartbeat_age)} ago."
    if not member.moved:
        return text
    jobs = ("at least " if len(member.moved) == MAX_JOBS else "") + counted(
        len(member.moved), "job"
    )
    return f"{text} It was running {jobs}, which it left to the others."


def _list(report: object, name: str) -> list[object]:
    items = report.get(name) if isinstance(report, dict) else None
    return items if isinstance(items, list) else []


def _number(value: Any, *path: str) -> float | None:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return max(value, 0) if isinstance(value, int | float) and abs(value) < 1e18 else None
