"""Changes jobs: many in one request, each only if its revision is the one that was read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, TypeVar

from mistral_sched.batches import batched
from mistral_sched.errors import InvalidJob
from mistral_sched.stores.etcd import ops
from mistral_sched.stores.etcd.client import Client, Compacted
from mistral_sched.stores.etcd.layout import LIVE, Edit, Layout, Record
from mistral_sched.stores.etcd.ops import Op
from mistral_sched.stores.etcd.snapshot import Snapshot

T = TypeVar("T")

Decision = Record | Edit | Literal["remove"] | None
"""What is to become of a job. None leaves it alone."""

_MAX_REMEMBERED = 20_000
_MAX_WRITES_PER_JOB = 16
_HEADROOM = 4096  # for conditions, and what etcd wraps a request in


class Table:
    """etcd allows a transaction within another as many operations as the outer one leaves over.

    So one request holds about a hundred independent changes, or 64 * 64 writes that stand or
    fall together.
    """

    def __init__(self, client: Client) -> None:
        self.client = client
        self.keys = Layout(client.address.prefix)
        self.max_conditions = client.address.max_txn_ops // 2
        self._max_changes = client.address.max_txn_ops - _MAX_WRITES_PER_JOB
        self._max_bytes = client.address.max_request_bytes - _HEADROOM
        # What we last wrote to jobs that have an owner. It saves reading them before the next
        # write, and is never trusted: that write checks the revision.
        self._remembered: dict[str, Record] = {}

    def snapshot(self) -> Snapshot:
        return Snapshot(self.client, self.keys)

    def view(self, look: Callable[[Snapshot], T]) -> T:
        """Look again if a compaction takes the snapshot away."""
        for _ in self.client.attempts():
            with contextlib.suppress(Compacted):
                return look(self.snapshot())
        raise AssertionError("attempts() ends by raising")

    def records(self, ids: Sequence[str]) -> list[Record]:
        return self.view(lambda snapshot: snapshot.records(ids))

    def commit(self, edits: Sequence[Edit], guards: Sequence[ops.Item] = ()) -> bool:
        """Make all the edits, unless an old job or a guard has changed. Guards are touched."""
        conditions = [self._unchanged(edit) for edit in edits if edit.old]
        conditions += [ops.unchanged(guard.key, guard.revision) for guard in guards]
        writes = [write for edit in edits for write in self.keys.writes(edit)]
        writes += [ops.put(guard.key) for guard in guards]
        self._check_size(len(edits), len(writes), ops.size(writes) + _weight(conditions))
        if len(writes) > self.max_conditions:
            writes = [ops.when((), some) for some in batched(writes, self.max_conditions)]
        reply = self.client.write(writes, conditions)
        if reply.succeeded:
            self._remember(edits, reply.revision)
        return reply.succeeded

    def apply(self, edits: Iterable[Edit], spare_bytes: int = 0) -> list[Edit]:
        """Make each edit whose job is as it was read, or absent if it is new. Return those."""
        made = []
        for batch, request in self._batches(edits, spare_bytes):
            reply = self.client.write(request)
            parts = zip(batch, reply.parts, strict=True)
            done = [edit for edit, part in parts if part["response_txn"].get("succeeded")]
            self._remember(done, reply.revision)
            made += done
        return made

    def change(self, ids: Iterable[str], decide: Callable[[Record], Decision]) -> list[Record]:
        """Do to each job what `decide` says of its latest record.

        Return the jobs that changed as they are now, or as they were if they are removed.
        """
        pending, changed = dict.fromkeys(ids), []
        for _ in self.client.attempts():
            recalled = [job for job_id in pending if (job := self._remembered.pop(job_id, None))]
            edits = _edits(recalled, decide)
            # Only a record that was just read can show that there is nothing to do.
            unknown = [job_id for job_id in pending if job_id not in edits]
            edits |= _edits(self.records(unknown), decide)
            made = [job for edit in self.apply(edits.values()) if (job := edit.new or edit.old)]
            changed += made
            if len(made) == len(edits):
                break
            pending = dict.fromkeys(edits.keys() - {job.id for job in made})
        return changed

    def _unchanged(self, edit: Edit) -> Op:
        job = edit.old or edit.new
        assert job is not None
        return ops.unchanged(self.keys.jobs + job.id, edit.old.revision if edit.old else 0)

    def _batches(self, edits: Iterable[Edit], spare: int) -> Iterator[tuple[list[Edit], list[Op]]]:
        batch: list[Edit] = []
        request: list[Op] = []
        room = self._max_bytes
        for edit in edits:
            conditions, writes = [self._unchanged(edit)], self.keys.writes(edit)
            size = ops.size(writes) + _weight(conditions)
            self._check_size(1, len(writes), size + spare)
            if size > room or len(batch) == self._max_changes:
                yield batch, request
                batch, request, room = [], [], self._max_bytes
            batch.append(edit)
            request.append(ops.when(conditions, writes))
            room -= size
        if batch:
            yield batch, request

    def _check_size(self, jobs: int, writes: int, size: int) -> None:
        if size > self._max_bytes:
            remedy = "schedule fewer at once" if jobs > 1 else "pass a reference to the data"
            raise InvalidJob(
                f"{'the jobs take' if jobs > 1 else 'the job takes'} {size} bytes, and a request "
                f"to etcd holds {self._max_bytes} (max_request_bytes); {remedy}"
            )
        if writes > (most := self.max_conditions**2):
            raise InvalidJob(
                f"{jobs} jobs take {writes} writes, and a transaction in etcd holds {most} "
                f"(max_txn_ops); schedule at most {most * jobs // writes} such jobs at once"
            )

    def _remember(self, edits: Iterable[Edit], revision: int) -> None:
        remembered = self._remembered
        if len(remembered) >= _MAX_REMEMBERED:  # some were taken from us, or are due in a year
            remembered.clear()
        for job in (edit.new for edit in edits):
            if job and job.owner and job.shelf in LIVE and job.error is None:
                remembered[job.id] = job._replace(revision=revision)


def _edits(jobs: Iterable[Record], decide: Callable[[Record], Decision]) -> dict[str, Edit]:
    decisions = ((job, decide(job)) for job in jobs)
    return {job.id: _edit(job, new) for job, new in decisions if new}


def _edit(job: Record, new: Decision) -> Edit:
    return new if isinstance(new, Edit) else Edit(job, new if isinstance(new, Record) else None)


def _weight(conditions: Iterable[Op]) -> int:
    return sum(len(condition["key"]) + 16 for condition in conditions)
