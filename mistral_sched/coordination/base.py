"""What an engine needs of a coordinator."""

from __future__ import annotations

import abc

from mistral_sched.records import Node, Roster


class Coordinator(abc.ABC):
    """Decides which engines are dead.

    A wrong verdict makes jobs run again, and none makes them wait for their captures to expire.
    Neither loses a job: the store fences every write.
    """

    @abc.abstractmethod
    def dead(self, node_id: str, roster: Roster, in_contact_for: float) -> list[Node]:
        """The peers to evict. Called after each heartbeat of the engine `node_id`.

        `in_contact_for` is how long that engine has reached the store without a break.
        """
