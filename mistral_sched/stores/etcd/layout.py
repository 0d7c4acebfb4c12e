"""What is kept under which key.

    job/<id>                                      the job's record, with its call if that is short
    call/<id>                                     a long call, written once
    due/<shelf>/<queue>/<owner>/<entry>           every job
    key/<shelf>/<key>/<entry>                     jobs with a key, and schedules
    urgent/<shelf>/<queue>/<owner>/<rank>/<entry> live jobs with a priority
    turn/<key>/<entry>                            the serial job that is let through
    cancelled/<key>/<entry>                       cancelled as they ran, and waiting to be dropped
    failed/<entry>                                failed jobs, by when they failed
    note/<name>   note-due/<entry>                pauses, the use of limits, and wake-ups
    ended/<id>   ended-by/<index>/<entry>         the records of finished jobs, and their indexes
    node/<id>   hint/<name>   lock/<number>   version

An entry is a time and an id, in a form that sorts by both; its value is empty. The entries that
differ in nothing else make up a *run*, which a range read returns in due order. A job's entries
follow from its record, and change in the same transaction.
"""

from __future__ import annotations

import enum
import json
import struct
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote

from mistral_sched.controls import MAX_PRIORITY, PLAIN
from mistral_sched.records import SCHEDULE_PREFIX, Call, Capture, NewJob, Timer
from mistral_sched.stores.etcd import ops
from mistral_sched.stores.etcd.ops import END, Item, Op, Span

REVISION = "0001"
NOBODY = "-"
SCHEDULES = "!/"
"""In `key/`, stands in place of a key."""
_SHORT_CALL = 512
_TIME_WIDTH = 16

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Shelf(str, enum.Enum):
    WAITING = "w"
    RUNNING = "r"
    UNSETTLED = "n"
    BLOCKED = "b"
    FAILED = "f"
    UNLOADABLE = "u"


LIVE = (Shelf.WAITING, Shelf.RUNNING)
PARKED = (Shelf.UNSETTLED, Shelf.BLOCKED)
PENDING = (Shelf.WAITING, *PARKED)
FAILED = (Shelf.FAILED, Shelf.UNLOADABLE)


class Record(NamedTuple):
    id: str
    revision: int
    """That of its key when it was read; 0 if it has yet to be stored."""
    shelf: Shelf
    run_at: float
    func_name: str
    call: list[str | None] | None
    """The call's other fields, unless they are under a key of their own."""
    key: str | None
    owner: str | None
    captured_at: float | None
    attempt: int
    controls: str | None
    queue: str
    priority: int
    serial: bool
    crashes: int = 0
    failures: int = 0
    cancelled: bool = False
    failed_at: float | None = None
    error: str | None = None
    postponed: int = 0
    progress: str | None = None
    """These two are stored only when set, since version 0.1.0 cannot read them."""

    @property
    def is_schedule(self) -> bool:
        return self.id.startswith(SCHEDULE_PREFIX)

    @property
    def timer(self) -> Timer:
        return Timer(self.run_at, self.id, self.crashes, self.priority)

    @property
    def entering(self) -> Shelf:
        """Where it enters or re-enters: only settling may let a serial job through."""
        return Shelf.BLOCKED if self.serial else Shelf.WAITING

    def held_by(self, capture: Capture) -> bool:
        token = (capture.owner, capture.attempt)
        return self.shelf is Shelf.RUNNING and (self.owner, self.attempt) == token

    def uncaptured(self, shelf: Shelf = Shelf.WAITING) -> Record:
        return self._replace(shelf=shelf, captured_at=None)


class Edit(NamedTuple):
    """Without `old` a job is added, and without `new` removed."""

    old: Record | None
    new: Record | None
    call: Call | None = None
    """Given if the job is added, or its call changes."""
    besides: Sequence[Op] = ()
    """Other writes, made in the same transaction."""


def addition(job: NewJob) -> Edit:
    controls, captured, keyed = job.controls or PLAIN, job.captured_at is not None, job.keyed
    record = Record(
        job.id,
        0,
        Shelf.UNSETTLED if keyed else Shelf.RUNNING if captured else Shelf.WAITING,
        job.run_at,
        job.call.func_name,
        short_call(job.call),
        job.key,
        job.owner,
        job.captured_at,
        int(captured),
        job.controls and controls.to_json(),
        job.line,
        controls.priority,
        controls.serial and keyed,
    )
    return Edit(None, record, job.call)


def short_call(call: Call) -> list[str | None] | None:
    rest = list(call[1:])
    return rest if sum(len(text) for text in rest if text) <= _SHORT_CALL else None


def parse(job_id: str, item: Item) -> Record:
    shelf, *fields = json.loads(item.value)
    return Record(job_id, item.revision, Shelf(shelf), *fields)


def entry(moment: float, job_id: str = "") -> str:
    """The bits of a float that is not negative sort as the float does."""
    return struct.pack(">d", max(0.0, moment)).hex() + job_id


def entry_of(key: str) -> str:
    return key.rpartition("/")[2]


def id_of(key: str) -> str:
    return entry_of(key)[_TIME_WIDTH:]


def time_of(key: str) -> float:
    moment: float = struct.unpack(">d", bytes.fromhex(entry_of(key)[:_TIME_WIDTH]))[0]
    return moment


def between(run: str, since: float, until: float) -> Span:
    """Both ends are included."""
    return Span(run + entry(since), run + entry(until, END))


def segment(text: str | None) -> str:
    """Any text, as one part of a key."""
    return f"{NOBODY}/" if text is None else f"={quote(text, safe='')}/"


class Layout:
    def __init__(self, prefix: str) -> None:
        self.root = root = f"{prefix}/:"  # no prefix holds a colon, so none lies within our keys
        self.jobs = f"{root}job/"
        self.calls = f"{root}call/"
        self.turns = f"{root}turn/"
        self.cancelled = f"{root}cancelled/"
        self.failed = f"{root}failed/"
        self.nodes = f"{root}node/"
        self.hints = f"{root}hint/"
        self.locks = f"{root}lock/"
        self.notes = f"{root}note/"
        self.notes_due = f"{root}note-due/"
        self.ended = f"{root}ended/"
        self.ended_by = f"{root}ended-by/"
        self.version = f"{root}version"
        self.due = {shelf: f"{root}due/{shelf.value}/" for shelf in Shelf}
        self.keyed = {shelf: f"{root}key/{shelf.value}/" for shelf in Shelf}
        self.urgent = {shelf: f"{root}urgent/{shelf.value}/" for shelf in LIVE}

    def entries(self, job: Record | None) -> list[str]:
        if job is None:
            return []
        shelf, name = job.shelf, entry(job.run_at, job.id)
        # An unloadable job has no owner, and is sought by its function.
        holder = segment(job.func_name) if shelf is Shelf.UNLOADABLE else f"{job.owner or NOBODY}/"
        keys = [f"{self.due[shelf]}{job.queue}/{holder}{name}"]
        if job.is_schedule:
            keys.append(self.keyed[shelf] + SCHEDULES + name)
        elif job.failed_at is not None:
            keys.append(self.failed + entry(job.failed_at, job.id))
        if job.key is not None:
            keys.append(self.keyed[shelf] + segment(job.key) + name)
            if job.serial and shelf in LIVE:
                keys.append(self.turns + segment(job.key) + name)
        if job.cancelled and shelf in PENDING:
            keys.append(self.cancelled + segment(job.key) + name)
        if job.priority and shelf in LIVE:
            rank = MAX_PRIORITY - job.priority
            keys.append(f"{self.urgent[shelf]}{job.queue}/{holder}{rank:03}/{name}")
        return keys

    def writes(self, edit: Edit) -> list[Op]:
        old, new, call, besides = edit
        before, after = self.entries(old), self.entries(new)
        writes = [ops.delete(key) for key in before if key not in after]
        writes += [ops.put(key) for key in after if key not in before]
        if new is not None:
            # The id and the revision are the key's. See `Record.progress` for the last two.
            fields = new[2:] if new.postponed or new.progress else new[2:-2]
            writes.append(ops.put(self.jobs + new.id, _to_json(fields)))
            if call is not None and new.call is None:
                writes.append(ops.put(self.calls + new.id, pack_call(call)))
        if old is not None:
            if new is None:
                writes.append(ops.delete(self.jobs + old.id))
            if old.call is None and (new is None or new.call is not None):
                writes.append(ops.delete(self.calls + old.id))
        return [*writes, *besides]


def pack_call(call: Call) -> str:
    """The arguments come last and as they are: escaping JSON again could double its size."""
    _, factory_name, arguments, serializers, context = call
    return f"{_to_json([factory_name, serializers, context, arguments is None])}\n{arguments or ''}"


def unpack_call(value: bytes) -> list[str | None]:
    head, _, arguments = value.decode().partition("\n")
    factory_name, serializers, context, no_arguments = json.loads(head)
    return [factory_name, None if no_arguments else arguments, serializers, context]
