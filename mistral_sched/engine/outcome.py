"""The one value that every attempt ends in."""

from __future__ import annotations

from typing import Literal, NamedTuple

from mistral_sched.listeners import Ending
from mistral_sched.records import Failure


class Outcome(NamedTuple):
    ending: Ending | Literal["unstarted", "ticked", "crashed"]
    failure: Failure | None = None
    """With any ending that leaves an error or a new due time. "crashed" costs a delivery."""

    @classmethod
    def of(cls, failure: Failure) -> Outcome:
        return cls("failed" if failure.retry_at is None else "retry", failure)


DONE = Outcome("done")
CANCELLED = Outcome("cancelled")
INTERRUPTED = Outcome("interrupted")
"""The job may have left its work unfinished, through no fault of its own. It runs again."""
UNSTARTED = Outcome("unstarted")
TICKED = Outcome("ticked")
"""A schedule has stored its next due time, and there is nothing left to write."""
