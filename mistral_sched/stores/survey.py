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
    """Part of its function, factory, key, arguments or error, in either ASCII case."""
    after: Position | None = None
    """Begin just past this, in the direction of the search."""
    reverse: bool = False
    """The latest first."""


class Page(NamedTuple):
    jobs: list[StoredJob]
    next: Position | None
    """The `after` that goes on from here, or None if no further job can match."""
