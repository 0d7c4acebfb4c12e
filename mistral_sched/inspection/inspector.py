"""The questions that the command line and the dashboard ask."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any, Literal

from mistral_sched.calls.encoding import storable
from mistral_sched.config.settings import Settings
from mistral_sched.errors import InvalidJob
from mistral_sched.inspection.display import details, finished, stage, summary
from mistral_sched.inspection.overview import Overview, read_overview
from mistral_sched.inspection.reasons import ClusterView
from mistral_sched.inspection.workflows import steps_and_children
from mistral_sched.records import FAILED, NOT_FAILED, Finished, Job, State
from mistral_sched.stores.base import Store
from mistral_sched.stores.queries import Filter, Lookup, Order, Position, Stage, contains
from mistral_sched.views import IN_STATE

MAX_SEARCHED = 20_000
_RECORDS_AT_ONCE = 500
_HELD = (State.HELD_NEW, State.HELD_KEY, State.HELD_LIMIT, State.HELD_CHILDREN, State.HELD_SIGNAL)

Listing = tuple[list[dict[str, Any]], Position | None]
"""Jobs as they are shown, and the place from which to go on."""


class Inspector:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings

    def now(self) -> float:
        self._store.clock.sync(0)
        return self._store.clock.earliest()

    def view(self) -> ClusterView:
        return ClusterView(self._store, self._settings)

    def overview(self) -> Overview:
        return read_overview(self.view())

    def job(self, job_id: str) -> dict[str, Any] | None:
        """All that may be shown of a job, and why it is not done; or else its record."""
        job = self._get(storable(job_id))
        if job is None:
            records = self._store.history(Lookup(storable(job_id)), 1)
            return finished(records[0], whole=True) if records else None
        view = self.view()
        owner = view.member(job.owner)
        return {
            **details(job, view.now),
            "owner_label": owner and owner.label,
            "pod": view.pod_of(job),
            "reason": view.explain(job),
            **steps_and_children(self._store, job, view.now),
        }

    def count(self, where: Filter, *, failed: bool) -> int:
        """How many jobs `retry_all` would find, or else `cancel_all`, running ones included."""
        if where == Filter():
            raise InvalidJob("counting needs a filter")
        where = where._replace(states=FAILED if failed else NOT_FAILED)
        return sum(tally.jobs for tally in self._store.count(where).tallies)

    def search(
        self,
        where: Filter,
        state: Stage | Literal["waiting"] | None,
        limit: int,
        *,
        after: Position | None = None,
        order: Order = "run_at",
        reverse: bool = False,
        patience: float = math.inf,
    ) -> Listing:
        """Fill a page in short steps, for at most about `patience` seconds.

        Text that is a job's id finds that job, whatever else is asked.
        """
        now = self.now()
        if where.text and (named := self._get(where.text)):
            return [summary(named, now)], None
        where = self._in_state(state, now)._replace(
            key=where.key, queues=where.queues, func_name=where.func_name, text=where.text
        )

        def step(after: Position | None, wanted: int) -> Listing:
            jobs, after = self._store.find(
                where,
                wanted,
                order=order,
                reverse=reverse,
                after=after,
                max_rows=MAX_SEARCHED,
                whole=True,
            )
            if state == "blocked":
                jobs = [job for job in jobs if stage(job, now) == state]
            return [summary(job, now) for job in jobs], after

        return _fill_page(step, after, limit, patience)

    def search_finished(
        self,
        where: Filter,
        limit: int,
        *,
        after: Position | None = None,
        recurring: str | None = None,
        patience: float = math.inf,
    ) -> Listing:
        """As `search`, among the records, latest first. The text may be in a result too."""
        if where.text and (named := self._store.history(Lookup(where.text), 1)):
            return [finished(named[0])], None
        lookup = Lookup(None, where.key, where.func_name, recurring and storable(recurring))

        def step(after: Position | None, wanted: int) -> Listing:
            size = 1 + max(wanted, _RECORDS_AT_ONCE if where.text or where.queues else 0)
            records = self._store.history(lookup._replace(before=after), size)
            found = [record for record in records if _matches(where, record)]
            if len(found) > wanted:
                return [*map(finished, found[:wanted])], _position(found[wanted - 1])
            return [*map(finished, found)], _position(records[-1]) if len(records) == size else None

        return _fill_page(step, after, limit, patience)

    def _get(self, job_id: str) -> Job | None:
        return next((job for job in self._store.get([job_id], whole=True) if not job.tick), None)

    def _in_state(self, state: Stage | Literal["waiting"] | None, now: float) -> Filter:
        if state == "scheduled":
            return Filter((State.READY, State.HELD_UNTIL_DUE), running=False, due_after=now)
        if state == "due":
            return Filter((State.READY,), running=False, due_by=now)
        if state == "blocked":
            # A limited job is blocked once it is due. There may be very many that are not yet.
            any_due = self._store.exists(Filter((State.HELD_UNTIL_DUE,), due_by=now))
            return Filter((*_HELD, State.HELD_UNTIL_DUE) if any_due else _HELD)
        return IN_STATE[state]


def selecting(
    key: str | None, queue: str | None, func_name: str | None, text: str | None = None
) -> Filter:
    """The filter that a user asks for, in text that any store can take."""
    key, queue, func_name, text = (v and storable(v) for v in (key, queue, func_name, text))
    return Filter(queues=() if queue is None else (queue,), key=key, func_name=func_name, text=text)


def _fill_page(
    step: Callable[[Position | None, int], Listing],
    after: Position | None,
    limit: int,
    patience: float,
) -> Listing:
    found: list[dict[str, Any]] = []
    give_up_at = time.monotonic() + patience
    while True:
        more, after = step(after, limit - len(found))
        found += more
        if after is None or len(found) == limit or time.monotonic() >= give_up_at:
            return found, after


def _matches(where: Filter, record: Finished) -> bool:
    plain = (record.func_name, record.key, record.recurring, record.error)
    in_queue = not where.queues or record.queue in where.queues
    return in_queue and contains(where.text or "", plain, (record.result, record.arguments))


def _position(record: Finished) -> Position:
    return Position(record.finished_at, record.id)
