"""The questions that the command line and the dashboard ask."""

from __future__ import annotations

import math
import time
from typing import Any

from mistral_sched.calls.encoding import storable
from mistral_sched.config.settings import Settings
from mistral_sched.inspection.jobs import details
from mistral_sched.inspection.members import read_member
from mistral_sched.inspection.overview import Overview, assemble
from mistral_sched.inspection.reasons import ClusterView
from mistral_sched.job import StoredJob
from mistral_sched.stores import pauses
from mistral_sched.stores.base import Store
from mistral_sched.stores.survey import Page, Search

COUNT_EFFORT = 100_000
SEARCH_EFFORT = 20_000


class Inspector:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings

    def view(self) -> ClusterView:
        nodes = self._store.registry.nodes()
        self._store.clock.sync(0)
        now = self._store.clock.earliest()
        members = [read_member(node, now, self._settings.engine_timeout) for node in nodes]
        members.sort(key=lambda member: (member.role, member.name, member.id))
        return ClusterView(self._store, self._settings, now, members, self._paused())

    def _paused(self) -> frozenset[str]:
        if self._settings.scheduler_type == "legacy":  # its engines obey no pause
            return frozenset()
        return frozenset(pauses.among(pauses.stored(self._store), pauses.QUEUE))

    def overview(self) -> Overview:
        census = self._store.census(COUNT_EFFORT)
        return assemble(self.view(), census)

    def job(self, job_id: str) -> dict[str, Any] | None:
        """All that may be shown of a job, and why it is not done."""
        job = self._store.get(storable(job_id))
        return None if job is None else {**details(job), "reason": self.view().explain(job)}

    def search(self, search: Search, limit: int, patience: float = math.inf) -> Page:
        """Fill a page in short steps, for at most about `patience` seconds.

        Text that is a job's id finds that job, whatever else is asked.
        """
        key, queue, text = (t and storable(t) for t in (search.key, search.queue, search.text))
        search = search._replace(key=key, queue=queue, text=text)
        if text and (named := self._store.get(text)):
            return Page([named], None)
        jobs: list[StoredJob] = []
        give_up_at = time.monotonic() + patience
        while True:
            page = self._store.find(search, limit - len(jobs), SEARCH_EFFORT)
            jobs += page.jobs
            if page.next is None or len(jobs) == limit or time.monotonic() >= give_up_at:
                return Page(jobs, page.next)
            search = search._replace(after=page.next)
