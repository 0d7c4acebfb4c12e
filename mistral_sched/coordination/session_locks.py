"""Liveness from locks that the store frees when a connection ends, on top of heartbeats.

Each engine holds one lock, and waits on that of the next engine in a ring. So a crash is seen at
once, at a cost that does not grow with the cluster.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable

from mistral_sched.config.settings import Settings
from mistral_sched.coordination.heartbeats import HeartbeatCoordinator
from mistral_sched.records import Node, Roster
from mistral_sched.stores.sessions import SessionLocks, SessionLoop

LOG = logging.getLogger(__name__)

GRACE = 1.5
"""How long a live engine has to take its lock again, or failing that to heartbeat."""
_LOOK_AGAIN = 0.25
_LABEL = "session-lock"


class SessionLockCoordinator(HeartbeatCoordinator):
    def __init__(self, settings: Settings, open_session: Callable[[], SessionLocks]) -> None:
        super().__init__(settings)
        self._open_session = open_session
        self._loops: tuple[LockHolder, LockWatcher] | None = None

    def join(self, node_id: str, on_change: Callable[[], None]) -> str | None:
        holder = LockHolder(self._open_session, node_id, on_change)
        holder.run_once()  # before the engine registers, so that no peer finds its lock free
        if not holder.holding:
            LOG.info("Session locks are unsafe on this store; a crash takes engine_timeout to see")
            holder.finish()
            return None
        self._loops = (holder, LockWatcher(self._open_session, on_change))
        try:
            for loop in self._loops:
                loop.start()
        except RuntimeError:  # no more threads can start
            self.leave()
            holder.finish()
            raise
        return _LABEL

    def leave(self) -> None:
        loops, self._loops = self._loops or (), None
        for loop in loops:
            loop.stop()
        for loop in loops:
            loop.join()

    def safe_for(self, heartbeat_at: float) -> float:
        loops, usual = self._loops, super().safe_for(heartbeat_at)
        return min(GRACE, usual) if loops and loops[0].held_since > heartbeat_at else usual

    def dead(self, node_id: str, roster: Roster, in_contact_for: float) -> list[Node]:
        silent = super().dead(node_id, roster, in_contact_for)
        if self._loops is None:
            return silent
        watcher = self._loops[1]
        peers = [n.id for n in roster.nodes if n.coordinator == _LABEL and n.id != node_id]
        watcher.watch(sorted(peers, key=lambda peer: (peer < node_id, peer)))
        gone = watcher.gone
        return [
            node
            for node in roster.nodes
            if node in silent or (node.id in gone and roster.now - node.heartbeat_at >= GRACE)
        ]


class LockHolder(SessionLoop[SessionLocks]):
    """Keeps this engine's lock."""

    def __init__(
        self, open_session: Callable[[], SessionLocks], node_id: str, on_change: Callable[[], None]
    ) -> None:
        super().__init__(open_session)
        self.held_since = math.inf
        self._node_id = node_id
        self._on_change = on_change

    @property
    def holding(self) -> bool:
        return self.held_since < math.inf

    def use(self, session: SessionLocks) -> float | None:
        if self.holding:
            session.keep()
        elif not session.usable():
            return None
        elif session.take(self._node_id):
            self.held_since = time.monotonic()
            self._on_change()  # we may have been evicted meanwhile
        else:  # the server has yet to notice that our last session is over
            session.wait_for_release(self._node_id)
        return 0

    def session_closed(self, *, lost: bool) -> None:
        self.held_since = math.inf
        if lost:  # the store may refuse new connections and still serve those that are open
            self._on_change()


class LockWatcher(SessionLoop[SessionLocks]):
    """Waits on the next peer's lock. When that is free it looks at all: crashes come in runs."""

    def __init__(
        self, open_session: Callable[[], SessionLocks], on_change: Callable[[], None]
    ) -> None:
        super().__init__(open_session)
        self.gone: set[str] = set()
        self._on_change = on_change
        self._peers: list[str] = []
        self._free_since: dict[str, float] = {}
        self._excused: set[str] = set()
        self._suspicious = True

    def watch(self, peers: list[str]) -> None:
        """Take the peers, in the ring's order from this engine on."""
        before, self._peers = self._peers, peers
        if peers[:1] != before[:1]:
            self.disconnect()
            self.wake()

    def use(self, session: SessionLocks) -> float | None:
        peers = self._peers
        if not peers:
            self.finish()
            return None
        if self._suspicious:
            self._look(session, peers)
            if self._free_since:
                return _LOOK_AGAIN
        self._suspicious = session.wait_for_release(peers[0])
        return 0

    def _look(self, session: SessionLocks, peers: list[str]) -> None:
        asked_at = time.monotonic()
        free = set(peers) - session.held(peers)
        news = free - self._free_since.keys()
        self._excused &= free
        self._free_since = {peer: self._free_since.get(peer, time.monotonic()) for peer in free}
        self.gone = {p for p in free - self._excused if asked_at - self._free_since[p] >= GRACE}
        if news or self.gone:  # news may be a peer that has stopped, and left jobs to adopt
            self._on_change()

    def session_closed(self, *, lost: bool) -> None:
        self._suspicious = True
        if lost:
            # The store may have restarted, which frees every lock. Until a peer is seen with its
            # lock again, only its heartbeat can tell.
            self._excused = set(self._peers)
            self._free_since, self.gone = {}, set()
