"""What the option `executor` plugs in: where a queue's due jobs run."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mistral_sched.config.settings import Settings
from mistral_sched.engine.pool import Pool, ThreadPool
from mistral_sched.errors import ConfigError
from mistral_sched.loop import Loop
from mistral_sched.records import Roster, Timer
from mistral_sched.stores.base import Store

if TYPE_CHECKING:
    from mistral_sched.engine.engine import Engine
    from mistral_sched.engine.intake import Intake
    from mistral_sched.engine.queue import Queue


class Driver:
    """As it stands, this is `executor = local`.

    Each scheduler has one, even a client, so a subclass must connect lazily.
    """

    def __init__(self, store: Store, settings: Settings) -> None:
        self.store = store
        self.settings = settings

    def pool(self, engine: Engine, size: int) -> Pool:
        """Where the jobs that this process captures for a queue run."""
        return ThreadPool(size)

    def executor(self, queue: Queue) -> Executor | None:
        """What takes an engine's due jobs, if they are for other processes to capture."""
        return None

    def consumer(self, intake: Intake) -> Loop:
        """For a worker's queue: a loop that passes on the ids that it gets.

        It is woken when there is room for more.
        """
        raise ConfigError(
            f"executor = {self.settings.executor} has no workers of this kind; set executor = amqp"
        )

    def check(self, queues: Sequence[str]) -> str:
        """For the `check` command: try what these queues depend on, and say what was found."""
        return f"executor = {self.settings.executor} has none"


class Executor(Loop):
    """Has a queue's due jobs run elsewhere. Each waits in the store until a worker captures it."""

    contains_crashes = False
    """Whether a job that kills its process takes no other job with it."""

    def __init__(self, queue: Queue, name: str | None = None) -> None:
        super().__init__(name)
        self.queue = queue

    @abc.abstractmethod
    def room(self) -> int:
        """How many more jobs would start soon. Wake the queue when that has grown from nil."""

    @abc.abstractmethod
    def dispatch(self, timers: Sequence[Timer]) -> list[Timer]:
        """Take jobs that are due, or nearly. Return those that could not be taken."""

    @abc.abstractmethod
    def holds(self, job_id: str) -> bool:
        """Whether the job was taken, and must not be dispatched again yet."""

    def on_heartbeat(self, roster: Roster) -> None:
        """Called after each of the engine's heartbeats."""

    def report(self) -> dict[str, list[Any]]:
        """Lists to add to the engine's report."""
        return {}

    def wants_overdue(self) -> bool:
        """Whether this poll should steal the overdue jobs of live engines."""
        return True

    def loaders(self) -> Sequence[str]:
        """The nodes on whose behalf this poll revives the jobs whose code was missing."""
        return [self.queue.engine.node_id]
