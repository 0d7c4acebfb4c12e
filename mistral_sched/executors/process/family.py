"""Ends a child together with the processes that it has started."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
from collections import defaultdict
from pathlib import Path


def kill(leader: int) -> None:
    """Kill its process group and, where /proc shows them, its descendants that have left that."""
    with contextlib.suppress(OSError):
        os.killpg(leader, signal.SIGSTOP)  # so that they start no more meanwhile
    for pid in _descendants(leader):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def _descendants(leader: int) -> set[int]:
    children = defaultdict(list)
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            _, parent, _, session = (path / "stat").read_bytes().rpartition(b")")[2].split()[:4]
            # An orphan has a new parent, but still its session.
            children[leader if int(session) == leader else int(parent)].append(int(path.name))
    found, unseen = set[int](), [leader]
    while unseen:
        new = set(children[unseen.pop()]) - found
        found |= new
        unseen += new
    return found - {leader}


def die_with(lifeline: int) -> None:
    """Have Linux kill this process group when the other end of a pipe is closed.

    It needs no thread here, so it works while a job holds the interpreter lock.
    """
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
