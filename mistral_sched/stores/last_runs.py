"""How each schedule's last run ended, as a note. It needs no history, and covers failures too."""

from __future__ import annotations

import contextlib
import json

from mistral_sched.calls.tracebacks import headline
from mistral_sched.job import FinishedJob
from mistral_sched.records import Finished, Note, new_ids, schedule_id_of
from mistral_sched.stores.base import Store
from mistral_sched.stores.history import describe
from mistral_sched.stores.pauses import NEVER

_PREFIX = "last-run/"
_MAX_TEXT = 1000
_MAX_SCHEDULES = 1_000_000


def note(store: Store, record: Finished, failure: str | None) -> None:
    if store.admission is None or record.recurring is None:
        return
    name = _PREFIX + schedule_id_of(record.recurring)
    if failure or len(record.result or "") > _MAX_TEXT:
        reason = failure or "its result is too long to repeat here"
        record = record._replace(result=None, error=headline(reason)[:_MAX_TEXT])
    new = Note(name, new_ids(1)[0], NEVER, json.dumps(record))
    store.admission.swap(store.admission.note(name), new)  # if that fails, another has just ended


def forget(store: Store, schedule_id: str) -> None:
    if store.admission and (old := store.admission.note(_PREFIX + schedule_id)):
        store.admission.swap(old, None)


def stored(store: Store) -> list[Note]:
    return store.admission.notes(_PREFIX, NEVER, _MAX_SCHEDULES) if store.admission else []


def by_schedule(store: Store) -> dict[str | None, FinishedJob]:
    runs = []
    for each in stored(store):
        with contextlib.suppress(ValueError, TypeError):
            runs.append(describe(Finished(*json.loads(each.value))))
    return {run.recurring: run for run in runs}
