"""What remote execution needs of a message broker."""

from __future__ import annotations

import abc
import re
from collections.abc import Sequence

from mistral_sched.errors import SchedulerError

_JOB_ID = re.compile(r"[0-9a-z-]{1,36}")


class BrokerUnavailable(SchedulerError):
    """The broker refused, or did not answer within `broker_timeout`."""


class Outlet(abc.ABC):
    """The sending end of one queue, for one thread. It connects, and reconnects, as needed.

    Methods return within a bound, and raise `BrokerUnavailable` otherwise.
    """

    @abc.abstractmethod
    def send(self, ids: Sequence[str]) -> None:
        """Send one message for each job, in order, and wait until the broker has them all."""

    @abc.abstractmethod
    def depth(self) -> int:
        """How many messages, from anybody, wait in the queue. Called every few seconds."""

    @abc.abstractmethod
    def close(self) -> None: ...


def is_job_id(value: object) -> bool:
    return isinstance(value, str) and _JOB_ID.fullmatch(value) is not None
