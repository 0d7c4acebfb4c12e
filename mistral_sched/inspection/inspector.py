"""The questions that the command line and the dashboard ask."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

from mistral_sched.calls.encoding import storable
from mistral_sched.config.settings import Settings
from mistral_sched.errors import InvalidJob
from mistral_sched.inspection.jobs import details, finished
from mistral_sched.inspection.members import read_members
from mistral_sched.inspection.overview import Overview, assemble
from mistral_sched.inspection.reasons import ClusterView
from mistral_sched.job import FinishedJob
from mistral_sched.records import Finished
from mistral_sched.stores import lost_nodes, pauses
from mistral_sched.stores.base import Store
from mistral_sched.stores.history import Lookup, Selection, describe
from mistral_sched.stores.spellings import contains
from mistral_sched.stores.survey import Page, Position, Search

COUNT_EFFORT = 100_000
SEARCH_EFFORT = 20_000
_RECORDS_AT_ONCE = 500

T = TypeVar("T")
Question = TypeVar("Question", Search, Lookup, Selection)


class Inspector:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings

    def now(self) -> float:
        self._store.clock.sync(0)
        return self._store.clock.earliest()

    def view(self) -> ClusterView:
        nodes = self._store.registry.nodes()
        now = self.now()
        lost = lost_nodes.recent(self._store, now)
        everyone = read_members(nodes, lost, now, self._settings.engine_timeout)
        members, gone = everyone[: len(nodes)], tuple(everyone[len(nodes) :])
        return ClusterView(self._store, self._settings, now, members, self._paused(), gone)

    def _paused(self) -> frozenset[str]:
        if self._settings.scheduler_type == "legacy":  # its engines obey no pause
            return frozenset()
        return frozenset(pauses.among(pauses.stored(self._store), pauses.QUEUE))

    def overview(self) -> Overview:
        census = self._store.census(COUNT_EFFORT)
        return assemble(self.view(), census)

    def job(self, job_id: str) -> dict[str, Any] | None:
        """All that may be shown of a job, and why it is not done; or else its record."""
        job = self._store.get(storable(job_id))
        if job is None:
            history = self._store.history
            records = history.find(Lookup(storable(job_id)), 1) if history else []
            return finished(describe(records[0])) if records else None
        view = self.view()
        owner = view.owner_of(job)
        return {
            **details(job, view.now),
            "owner_label": owner and owner.label,
            "pod": view.pod_of(job),
            "reason": view.explain(job),
        }

    def count(self, selection: Selection, *, failed: bool) -> int:
        """How many jobs `retry_all` would find, or else `cancel_all`, running ones included."""
        if self._store.groups is None or selection == Selection():
            raise InvalidJob("counting needs a filter, and a SQL store or etcd")
        return self._store.groups.count(_storable(selection), failed=failed)

    def search(self, search: Search, limit: int, patience: float = math.inf) -> Page:
        """Fill a page in short steps, for at most about `patience` seconds.

        Text that is a job's id finds that job, whatever else is asked.
        """
        search = _storable(search)
        if search.text and (named := self._store.get(search.text)):
            return Page([named], None)

        def step(after: Position | None, wanted: int) -> Page:
            jobs, after = self._store.find(search._replace(after=after), wanted, SEARCH_EFFORT)
            now = self.now()
            return Page([job for job in jobs if search.admits(job, now)], after)

        return Page(*_fill_page(step, search.after, limit, patience))

    def search_finished(
        self, search: Search, limit: int, patience: float = math.inf, recurring: str | None = None
    ) -> tuple[list[FinishedJob], Position | None]:
        """As `search`, among the records, latest first. The text may be part of a result."""
        search, history = _storable(search), self._store._require_history()
        if search.text and (named := history.find(Lookup(search.text), 1)):
            return [describe(named[0])], None
        lookup = _storable(Lookup(None, search.key, search.func_name, recurring))

        def step(after: Position | None, wanted: int) -> tuple[list[Finished], Position | None]:
            size = 1 + max(wanted, _RECORDS_AT_ONCE if search.text or search.queue else 0)
            records = history.find(lookup._replace(before=after), size)
            found = [record for record in records if _matches(search, record)]
            if len(found) > wanted:
                return found[:wanted], _position(found[wanted - 1])
            return found, _position(records[-1]) if len(records) == size else None

        records, after = _fill_page(step, search.after, limit, patience)
        return list(map(describe, records)), after


def _fill_page(
    step: Callable[[Position | None, int], tuple[list[T], Position | None]],
    after: Position | None,
    limit: int,
    patience: float,
) -> tuple[list[T], Position | None]:
    found: list[T] = []
    give_up_at = time.monotonic() + patience
    while True:
        more, after = step(after, limit - len(found))
        found += more
        if after is None or len(found) == limit or time.monotonic() >= give_up_at:
            return found, after


def _matches(search: Search, record: Finished) -> bool:
    plain = (record.func_name, record.key, record.recurring, record.error)
    in_queue = search.queue in (None, record.queue)
    return in_queue and contains(search.text or "", plain, (record.result,))


def _position(record: Finished) -> Position:
    return Position(record.finished_at, record.id)


def _storable(question: Question) -> Question:
    texts: dict[str, Any] = {
        name: storable(text) for name, text in question._asdict().items() if isinstance(text, str)
    }
    return question._replace(**texts)
