"""What an operator asks of a store, and the answers: cheap, however many jobs there are."""

from __future__ import annotations

from typing import Literal, NamedTuple

from mistral_sched.controls import LIMITED, queue_of
from mistral_sched.job import State, StoredJob

Stage = Literal["scheduled", "due", "blocked", "running", "failed"]
"""A state, with "waiting" told apart: not yet due, due, or held back by its key or its limit."""


class Tally(NamedTuple):
    queue: str
    stage: Stage
    jobs: int
    first_run_at: float
    """The earliest due time among them."""


def tally(line: str, stage: Stage, jobs: int, first_run_at: float) -> Tally:
    """For a store with limits. A job that is due and in a limit's line counts as blocked."""
    held_back = stage == "due" and line.startswith(LIMITED)
    return Tally(queue_of(line), "blocked" if held_back else stage, jobs, first_run_at)


def stage_of(job: StoredJob, now: float) -> Stage:
    if job.state != "waiting":
        return job.state
    if job.blocked:
        return "blocked"
    if job.run_at.timestamp() > now:
        return "scheduled"
    return "blocked" if job.limit else "due"


class Census(NamedTuple):
    now: float
    """The moment that divides due jobs from scheduled ones, on the store's clock."""
    tallies: list[Tally]
    """In any order. None is empty, and those of the same queue and stage add up."""
    capped: set[Stage]
    """The stages in which, in any queue, there may be more jobs than were counted."""


class Position(NamedTuple):
    """A place in due order. No job need be there."""

    run_at: float
    id: str


class Search(NamedTuple):
    """A job must match every field that is given."""

    state: State | None = None
    key: str | None = None
    queue: str | None = None
    text: str | None = None
    """Part of its function, key, arguments, progress or error, as they are shown, in any case."""
    after: Position | None = None
    """Begin just past this, in the direction of the search."""
    reverse: bool = False
    """The latest first."""
    # A store may ignore the rest, so callers check what it returns with `admits`.
    func_name: str | None = None
    owner: str | None = None
    stage: Stage | None = None
    """Narrows the state "waiting"."""
    by_failure: bool = False
    """With the state "failed", order and positions are by the time of failure."""

    def admits(self, job: StoredJob, now: float) -> bool:
        """Whether the job matches the fields that are compared whole."""
        wanted = (self.key, self.queue, self.func_name, self.owner, self.stage)
        found = (job.key, job.queue, job.func_name, job.owner, stage_of(job, now))
        return all(one in (None, other) for one, other in zip(wanted, found, strict=True))


class Page(NamedTuple):
    jobs: list[StoredJob]
    next: Position | None
    """The `after` that goes on from here, or None if no further job can match."""
