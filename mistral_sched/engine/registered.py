"""What engines and workers have in common: they are listed in the store, and send heartbeats."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from mistral_sched.attempts.run import Run
from mistral_sched.attempts.runtime import Runtime
from mistral_sched.coordination import open_coordinator
from mistral_sched.engine.base import Engine
from mistral_sched.engine.limiter import Limiter
from mistral_sched.engine.membership import Membership
from mistral_sched.engine.notifications import HintReceiver
from mistral_sched.engine.queues import ServedQueue
from mistral_sched.engine.report import Report
from mistral_sched.engine.settler import Settler
from mistral_sched.executors.base import Executor
from mistral_sched.records import Lease, Note, Roster
from mistral_sched.stores.lines import Hint


class RegisteredEngine(Engine):
    """A subclass makes its runners within `_joining`."""

    keeps_clock = True  # with each heartbeat

    def __init__(
        self, runtime: Runtime, role: str, *, listen: bool = True, node_id: str | None = None
    ) -> None:
        store, settings = runtime.store, runtime.settings
        super().__init__(runtime, store)
        self.queues: dict[str, ServedQueue] = {}
        self.executors: list[Executor] = []
        """A worker has neither."""
        self.membership = Membership(
            store,
            open_coordinator(store, settings),
            settings,
            role,
            node_id=node_id,
            captures=self.attempts.captures,
            report=Report(self.attempts, self.runners, self.executors),
            on_lease=self._on_lease,
            on_roster=self._on_roster,
        )
        self.settler = Settler(store.keys, self.left_unowned)
        self.limiter = Limiter(self.attempts, self.queues, lambda: self.membership.node_id)
        self.lasting_loops += [self.settler, self.limiter, self.membership]
        if listen and store.hint_line:
            self.lasting_loops.append(HintReceiver(store.hint_line, self._on_hint))

    @contextlib.contextmanager
    def _joining(self) -> Iterator[None]:
        """Join the cluster once nothing else can go wrong. If anything does, leave no child."""
        try:
            yield
            self.membership.join_cluster()
        except BaseException:
            for runner in self.runners:
                runner.pool.stop()
            raise

    def read_pauses(self) -> str:
        self.membership.read_notes()
        return self.membership.node_id

    def _on_hint(self, hint: Hint) -> None:
        if hint is Hint.NODES:
            self.membership.wake()
        elif hint is Hint.CANCEL:
            self.check_captures()

    def _on_lease(self, lease: Lease) -> None:
        self.attempts.captures.lease = lease
        for runner in self.runners:
            runner.offer_room()

    def _on_roster(self, roster: Roster, notes: Sequence[Note]) -> None:
        """Called after each heartbeat."""

    def _on_recorded(self, runs: Sequence[Run]) -> None:
        self.settler.note(runs)
        self.limiter.note_recorded(runs)

    def _release_waiting_jobs(self) -> None:
        self.membership.give_up_waiting_jobs()

    def _leave(self) -> None:
        self.membership.leave()
