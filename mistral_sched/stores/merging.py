"""What `if_waiting` means, for every store."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from mistral_sched.controls import Controls
from mistral_sched.errors import InvalidJob


class Newcomer(NamedTuple):
    """An unsettled job."""

    id: str
    controls: str


class Verdict(NamedTuple):
    kept: list[str]
    dropped: list[str]
    skipped: dict[str, str]
    """The dropped newcomers that stood back for another job, and its id."""
    replaces: bool
    """Whether the settled jobs that wait with this key are to be removed."""


def merge(newcomers: Sequence[Newcomer], waiting: str | None) -> Verdict:
    """Judge a key's newcomers in order. `waiting` is the id of a settled job that waits."""
    kept: list[str] = []
    dropped, skipped, replaces = [], {}, False
    for job_id, controls in newcomers:
        if_waiting = "add"
        with contextlib.suppress(InvalidJob):  # the engine that runs it will say so
            if_waiting = Controls.from_json(controls).if_waiting
        if if_waiting == "skip" and waiting is not None:
            dropped.append(job_id)
            skipped[job_id] = waiting
        elif if_waiting == "replace":
            dropped += kept
            kept, waiting, replaces = [job_id], job_id, True
        else:
            kept.append(job_id)
            waiting = waiting or job_id
    return Verdict(kept, dropped, skipped, replaces)
