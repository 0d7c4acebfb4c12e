"""What an engine needs of a coordinator."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable

from mistral_sched.records import Node, Roster


class Coordinator(abc.ABC):
    """Decides which engines are dead.

    A wrong verdict makes jobs run again, and none makes them wait for their captures to expire.
    Neither loses a job: the store fences every write.
    """

    def join(self, node_id: str, on_change: Callable[[], None]) -> str | None:
        """Begin to vouch for an engine that is about to register, and to watch its peers.

        `on_change` asks for an early heartbeat, and so for a call of `dead`. What is returned
        reaches the peers as `Node.coordinator`: judge only the peers that are vouched for alike.
        """
        return None

    def leave(self) -> None:  # noqa: B027
        """Undo `join`, if it was called. An engine that was evicted then joins under a new id."""

    def safe_for(self, heartbeat_at: float) -> float:
        """For how long peers will let us be, after a heartbeat sent at that monotonic time.

        Past that, an engine starts no job until its next heartbeat: a peer may be running it.
        """
        return math.inf

    @abc.abstractmethod
    def dead(self, node_id: str, roster: Roster, in_contact_for: float) -> list[Node]:
        """The peers to evict. Called after each heartbeat of the engine `node_id`.

        `in_contact_for` is how long that engine has reached the store without a break.
        """
