"""What schedulers, executors and stores pass to each other.

Times are seconds since the epoch, on the store's clock.
"""

from __future__ import annotations

import os
import random
import time
from dataclasses import dataclass
from typing import NamedTuple


class Secret(str):
    """Text that stays out of every repr, and so out of SQL logs and error messages."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "<hidden>"


class Call(NamedTuple):
    """What a job calls. The last three fields are JSON."""

    func_name: str
    factory_name: str | None
    arguments: str | None
    serializers: str | None
    context: Secret | None


@dataclass(slots=True)
class NewJob:
    """A job to insert. With `captured_at`, it is born captured, on its first attempt."""

    id: str
    run_at: float
    key: str | None
    call: Call
    owner: str | None = None
    captured_at: float | None = None


class Timer(NamedTuple):
    """All that an engine remembers of a waiting job. Timers sort in due order."""

    run_at: float
    id: str
    crashes: int = 0


class Capture(NamedTuple):
    """The right to run a job once. `owner` and `attempt` are the token that fences its writes."""

    id: str
    owner: str
    attempt: int
    run_at: float
    crashes: int
    call: Call


class Failure(NamedTuple):
    error: str
    started: bool = True
    """False when the attempt was given up before it began, and so does not count."""
    unloadable: bool = False
    """The job's code is missing on this engine; another engine may have it."""


class Node(NamedTuple):
    """A registered engine."""

    id: str
    name: str
    heartbeat_at: float
    stopping: bool
    coordinator: str | None = None
    """What vouches for it besides its heartbeat."""


class Roster(NamedTuple):
    """What an engine learns from one heartbeat."""

    now: float
    nodes: list[Node]
    unowned_jobs: bool
    """A job with no live owner is due soon."""
    legacy_jobs: bool
    """A job in the legacy table is due soon."""


# Not os.urandom(), which lets go of the GIL and so costs each schedule() two thread switches.
_noise = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_noise.seed)


def new_ids(count: int) -> list[str]:
    """Make rising version 7 UUIDs, so that inserts land at the end of the index."""
    millis, nanos = divmod(time.time_ns(), 1_000_000)
    noise = _noise.getrandbits(64)
    prefix = (
        f"{millis >> 16:08x}-{millis & 0xFFFF:04x}-7{nanos * 4096 // 1_000_000:03x}-"
        f"{0x8000 | noise >> 50:04x}-"
    )
    first = noise & (2**47 - 1)  # one bit short, which leaves room to count
    return [f"{prefix}{tail:012x}" for tail in range(first, first + count)]
