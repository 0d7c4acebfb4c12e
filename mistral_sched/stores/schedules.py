"""Reads and writes schedules, by `rules.schedules`. Each write holds the lock of its name."""

from __future__ import annotations

import logging
from collections.abc import Callable

from mistral_sched.batches import batched
from mistral_sched.records import Edit, Finished, Job, Schedule, State
from mistral_sched.rules import schedules as rules
from mistral_sched.stores.base import Changes, Store, View
from mistral_sched.stores.queries import Filter

LOG = logging.getLogger(__name__)

_BATCH = 500


def read(store: Store | View, name: str) -> Schedule | None:
    return next(iter(store.read(Schedule, [name])), None)


def with_ticks(store: Store) -> dict[str, tuple[Schedule, Job]]:
    """Every schedule and its next tick, by name."""
    schedules = store.read(Schedule)
    ticks = {
        tick.id: tick
        for ids in batched([schedule.id for schedule in schedules], _BATCH)
        for tick in store.get(ids, whole=True)
    }
    return {each.name: (each, ticks[each.id]) for each in schedules if each.id in ticks}


def put(store: Store, wanted: Schedule, now: float) -> Job | None:
    """Add or change a schedule. Return its tick, which has no owner, unless nothing changed."""
    rules.next_tick(wanted, now, now)  # raises for times that never come
    tick: Job | None = None

    def plan(view: Store | View) -> Changes:
        nonlocal tick
        old, new, tick = read(view, wanted.name), wanted, None
        if old is not None:
            new = wanted._replace(id=old.id, paused=old.paused, last_run=old.last_run)
            for job in view.get([old.id]):
                if new == old and job.state is State.READY:
                    return Changes()
                edit = rules.redefine(job, old, new, now)
                tick = job.changed(edit.changes or {})
                return Changes(edits=[edit], put=[new])
        tick = rules.first_tick(new, now)
        return Changes(inserts=[tick], put=[new])

    plan(store)  # every engine adds its schedules at each start, which should take no lock
    if tick is not None:
        store.decide([_lock(wanted.name)], plan)
    return tick


def remove(store: Store, name: str) -> bool:
    def plan(view: View, schedule: Schedule) -> Changes:
        return Changes([Edit(tick, None) for tick in view.get([schedule.id])], delete=[schedule])

    return _change(store, name, plan)


def set_paused(store: Store, name: str, *, paused: bool) -> bool:
    return _change(store, name, lambda _, schedule: Changes(put=[schedule._replace(paused=paused)]))


def note_last_run(store: Store, run: Job, record: Finished, failure: str | None) -> None:
    """A run of a removed schedule is never taken for one of a new schedule with that name."""

    def plan(_: View, schedule: Schedule) -> Changes:
        if run.schedule_id not in (None, schedule.id):  # an upgraded run may have none
            return Changes()
        return Changes(put=[rules.with_last_run(schedule, record, failure)])

    if run.schedule is not None:
        _change(store, run.schedule, plan)


def drop_missed_runs(store: Store, func_name: str | None = None, spared_for: float = 0) -> None:
    """Remove the unloadable runs that should not be caught up, of one function or of all.

    Those that failed in the last `spared_for` seconds are left.
    """
    where = Filter(states=(State.UNLOADABLE,), has_schedule=True, func_name=func_name)
    if not (runs := store.find(where, None).jobs):
        return
    store.clock.sync(0)
    schedules, now = with_ticks(store), store.clock.earliest()
    edits = [
        Edit(run, None)
        for run in rules.missed_runs(runs, schedules, now)
        if not spared_for or (run.failed_at or 0) + spared_for <= now
    ]
    for some in batched(edits, _BATCH):
        if count := len(store.change(some)):
            LOG.warning("Dropped %d runs of schedules that could not be loaded in time", count)


def _change(store: Store, name: str, plan: Callable[[View, Schedule], Changes]) -> bool:
    """Return whether there is such a schedule."""
    schedule: Schedule | None = None

    def if_found(view: View) -> Changes:
        nonlocal schedule
        schedule = read(view, name)
        return Changes() if schedule is None else plan(view, schedule)

    store.decide([_lock(name)], if_found)
    return schedule is not None


def _lock(name: str) -> str:
    return f"schedule/{name}"
