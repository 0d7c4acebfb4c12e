"""Engines and workers, and what each last said of its work."""

from __future__ import annotations

import collections
import json
from dataclasses import dataclass, field, replace
from typing import Literal

from mistral_sched.inspection.display import counted, duration, label
from mistral_sched.records import LOST_JOBS, LostNode, Node
from mistral_sched.stores.base import Store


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
    expired: float | None
    rate: float | None
    """Jobs ended per second. Like `running` and `lateness`, it is None for a silent node."""
    lateness: Lateness | None
    stalled: tuple[str, ...] = ()
    """The queues in which every worker is held by a job that has timed out."""
    executors: dict[str, str] = field(default_factory=dict)
    """By queue."""
    pods: tuple[Pod, ...] = ()
    """Up to 100 for each queue, those in trouble first."""
    troubles: tuple[str, ...] = ()
    moved: dict[str, str] = field(default_factory=dict)
    """The jobs that a lost node was running: the function of each, by id."""


def read_members(store: Store, now: float, timeout: float) -> tuple[list[Member], list[Member]]:
    """The registered nodes by role and name, and the lost ones, the latest first."""
    nodes = sorted(store.nodes(), key=lambda node: (node.role, node.name, node.id))
    lost = sorted(store.read(LostNode), key=lambda row: -row.lost_at)
    members = [read_member(node, now, timeout) for node in nodes]
    members += [_lost_member(row, now) for row in lost if row.expires_at > now]
    names = collections.Counter(member.name for member in members)
    members = [replace(m, label=label(m.name, m.id)) if names[m.name] > 1 else m for m in members]
    return members[: len(nodes)], members[len(nodes) :]


def read_member(node: Node, now: float, timeout: float) -> Member:
    age = max(now - node.heartbeat_at, 0)
    report = json.loads(node.report or "{}")
    recent = report if age <= timeout else {}
    return Member(
        id=node.id,
        name=node.name,
        label=node.name,
        role=node.role,
        state="silent" if age > timeout else "stopping" if node.stopping else "live",
        queues=node.queues,
        uptime=round(max(now - node.started_at, 0), 3),
        heartbeat_age=round(age, 3),
        running=recent.get("running"),
        done=report.get("done"),
        failed=report.get("failed"),
        expired=report.get("expired"),
        rate=recent.get("rate"),
        lateness=Lateness(**late) if (late := recent.get("lateness")) else None,
        stalled=tuple(node.queues[place] for place in recent.get("stalled", ())),
        pods=tuple(Pod(*fields) for fields in recent.get("pods", ())),
        troubles=tuple(recent.get("troubles", ())),
        executors=dict(zip(node.queues, report.get("executors", ()), strict=False)),
    )


def _lost_member(row: LostNode, now: float) -> Member:
    node = Node(row.id, row.name, row.heartbeat_at, role=row.role, started_at=row.started_at)
    member = read_member(node, now, timeout=0)
    queues = tuple(row.queues.split(","))
    return replace(member, state="lost", queues=queues, moved=json.loads(row.jobs))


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
    jobs = counted(len(member.moved), "job")
    if len(member.moved) == LOST_JOBS:
        jobs = f"at least {jobs}"
    return f"{text} It was running {jobs}, which it left to the others."
