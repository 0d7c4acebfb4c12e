"""Engines and workers, and what each last said of its work."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass
from typing import Any, Literal

from mistral_sched.records import Node


@dataclass(frozen=True)
class Lateness:
    """Seconds from when recent jobs were due to when they started."""

    median: float
    max: float


@dataclass(frozen=True)
class Member:
    id: str
    name: str
    role: str
    state: Literal["live", "stopping", "silent"]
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
        role=node.role,
        state="silent" if age > timeout else "stopping" if node.stopping else "live",
        queues=node.queues,
        uptime=round(max(now - node.started_at, 0), 3),
        heartbeat_age=round(age, 3),
        running=_number(recent, "running"),
        done=_number(report, "done"),
        failed=_number(report, "failed"),
        rate=_number(recent, "rate"),
        lateness=None if median is None or worst is None else Lateness(median, worst),
        stalled=_stalled(recent, node.queues),
    )


def serving(members: list[Member], queue: str, role: str = "engine") -> list[Member]:
    return [m for m in members if m.role == role and m.state == "live" and queue in m.queues]


def describe_stall(member: Member) -> str:
    return (
        f"Every worker for {', '.join(member.stalled)} on {member.name} is stuck in a job that "
        f"has timed out. Restart that {member.role}."
    )


def _stalled(report: object, queues: tuple[str, ...]) -> tuple[str, ...]:
    places = report.get("stalled") if isinstance(report, dict) else None
    if not isinstance(places, list):
        return ()
    return tuple(queue for place, queue in enumerate(queues) if place in places)


def _number(value: Any, *path: str) -> float | None:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return max(value, 0) if isinstance(value, int | float) and abs(value) < 1e18 else None
