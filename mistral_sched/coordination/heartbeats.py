"""Liveness from the heartbeats in the store."""

from __future__ import annotations

from mistral_sched.config.settings import Settings
from mistral_sched.coordination.base import Coordinator
from mistral_sched.records import Node, Roster


class HeartbeatCoordinator(Coordinator):
    def __init__(self, settings: Settings) -> None:
        self._timeout = settings.engine_timeout

    def safe_for(self, heartbeat_at: float) -> float:
        return self._timeout

    def dead(self, node_id: str, roster: Roster, in_contact_for: float) -> list[Node]:
        if in_contact_for < self._timeout:
            return []
        return [
            node
            for node in roster.nodes
            if node.id != node_id and roster.now - node.heartbeat_at > self._timeout
        ]
