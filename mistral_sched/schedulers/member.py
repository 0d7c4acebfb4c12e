"""What engines and workers have in common: they are listed in the store, and hold captures."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mistral_sched.coordination import open_coordinator
from mistral_sched.executors.report import Report
from mistral_sched.executors.runner import Runner
from mistral_sched.records import Standing
from mistral_sched.schedulers.engine import Engine
from mistral_sched.schedulers.hints import Hints
from mistral_sched.schedulers.membership import Membership
from mistral_sched.schedulers.settler import Settler
from mistral_sched.settings import Settings
from mistral_sched.stores.base import Store
from mistral_sched.stores.lines import Hint


class Member(Engine):
    """A subclass calls `membership.join_cluster()` once nothing else can go wrong."""

    keeps_clock = True  # with each heartbeat

    def __init__(
        self,
        store: Store,
        runners: Sequence[Runner],
        settings: Settings,
        role: str,
        *,
        listen: bool = True,
    ) -> None:
        super().__init__(store, runners, settings.store_timeout)
        coordinator = open_coordinator(store, settings)
        self.membership = member = Membership(store, coordinator, settings, role)
        self.settler = Settler(store.keys, self.left_unowned)
        self.presence = [self.settler, member]
        self._handlers: dict[Hint, Callable[[], None]] = {
            Hint.NODES: member.wake,
            Hint.CANCEL: self.check_captures,
        }
        if listen and store.hint_line:
            self.presence.append(Hints(store.hint_line, self._handlers))
        for runner in runners:
            runner.on_recorded.append(self.settler.note)
        member.on_evicted = self._on_evicted
        member.on_standing = self._on_standing
        member.report = Report(runners, store.clock.local)

    def _on_standing(self, standing: Standing) -> None:
        for runner in self.runners:
            runner.stand(standing)

    def _on_evicted(self) -> None:
        for runner in self.runners:
            runner.lose(runner.held())

    def _release_waiting_jobs(self) -> None:
        self.membership.give_up_waiting_jobs()

    def _leave(self) -> None:
        self.membership.leave()
