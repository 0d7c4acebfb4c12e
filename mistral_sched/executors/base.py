"""What an engine needs of an executor."""

from __future__ import annotations

import abc
from collections.abc import Sequence

from mistral_sched.records import Capture, Timer


class Executor(abc.ABC):
    """Takes due jobs from an engine and sees them captured, run and recorded.

    The engine keeps the timing. It hands over no more than `room()` allows, so that the rest of
    its jobs stay free to be shared.
    """

    @abc.abstractmethod
    def room(self) -> int:
        """How many more jobs would start soon."""

    @abc.abstractmethod
    def dispatch(self, owner: str, timers: Sequence[Timer], ahead: float) -> list[Timer]:
        """Take jobs that are due within `ahead` seconds. Return those that could not be taken."""

    @abc.abstractmethod
    def holds(self, job_id: str) -> bool:
        """Whether the job was taken, and its outcome is not yet in the store."""

    @abc.abstractmethod
    def reserve(self, captures: Sequence[Capture]) -> Reservation:
        """Keep places for jobs about to be inserted already captured. It may keep none."""


class Reservation(abc.ABC):
    size: int
    """How many of the captures, from the first, have a place."""

    @abc.abstractmethod
    def start(self) -> None:
        """The insert has committed."""

    @abc.abstractmethod
    def cancel(self) -> None:
        """The insert raised."""
