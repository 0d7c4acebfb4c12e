"""The nodes, whose jobs are free to take, and how those change hands."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mistral_sched.clock import StoreClock
from mistral_sched.controls import MAX_PRIORITY
from mistral_sched.records import (
    NOT_FAILED,
    SWEPT,
    Edit,
    Job,
    Node,
    PausedQueue,
    Roster,
    State,
    Timer,
)
from mistral_sched.stores.base import Low, Overdue, Search, Unowned, Urgent
from mistral_sched.stores.etcd import layout, migrating, ops
from mistral_sched.stores.etcd.layout import FOLDERS, NOBODY, READY, RUNNING
from mistral_sched.stores.etcd.ops import Item, Span
from mistral_sched.stores.etcd.snapshot import Snapshot, gaps_in
from mistral_sched.stores.etcd.table import Table

_SPARES = 32  # peers go for the same jobs, and another search costs more than these do

Candidates = tuple[list[str], Callable[[Job], bool]]
"""Ids from the indexes, the best first, and whether a ready job may still be taken."""


class Vacancies(NamedTuple):
    """The owners whose jobs may be taken.

    An engine registers before it owns a job, and never comes back under the same id. So an owner
    that was seen in or before a snapshot, and is not listed there, is dead for good.
    """

    nodes: list[Node]
    dead: set[str]
    stopping: set[str]

    def cover(self, job: Job) -> bool:
        left = job.owner is None or job.owner in self.stopping
        return job.owner in self.dead or (left and not job.running)

    def prefixes(self, index: dict[str, str], queues: Sequence[str]) -> list[str]:
        owners = {READY: {NOBODY, *self.dead, *self.stopping}, RUNNING: self.dead}
        return [f"{index[f]}{q}/{owner}/" for f in owners for q in queues for owner in owners[f]]


class Owners:
    def __init__(self, table: Table, clock: StoreClock) -> None:
        self._table = table
        self._client = table.client
        self._keys = table.keys
        self._clock = clock
        self._last_listed: list[Item] = []  # as of the last heartbeat; it only saves reads

    def register(self, node: Node) -> None:
        now, key = self._clock.earliest(), self._keys.nodes + node.id
        value = layout.dump_row(node._replace(started_at=now, heartbeat_at=now))
        self._client.write([ops.put(key, value)], [ops.unchanged(key, 0)])

    def nodes(self) -> list[Node]:
        return _nodes(ops.items(self._client.read([self._everyone()]).parts[0]))

    def remove(self, node_id: str, heartbeat_at: float | None) -> bool:
        key, conditions = self._keys.nodes + node_id, []
        if heartbeat_at is not None:
            items = ops.items(self._client.read([ops.get(key)]).parts[0])
            if not items or _nodes(items)[0].heartbeat_at != heartbeat_at:
                return False
            conditions.append(ops.unchanged(key, items[0].revision))
        reply = self._client.write([ops.delete(key)], conditions)
        return reply.succeeded and "deleted" in reply.parts[0]["response_delete_range"]

    def heartbeat(self, node: Node, soon: float) -> Roster:
        key, listed = self._keys.nodes + node.id, self._last_listed
        reads = [*map(ops.count, migrating.late_writes(self._keys)), self._everyone()]
        for _ in self._client.attempts():
            if mine := [item for item in listed if item.key == key]:
                touched = _nodes(mine)[0]._replace(
                    heartbeat_at=self._clock.earliest(), stopping=node.stopping, report=node.report
                )
                writes = [ops.put(key, layout.dump_row(touched)), *reads]
                reply = self._client.write(writes, [ops.unchanged(key, mine[0].revision)])
                if reply.succeeded:
                    break
            reply = self._client.read(reads)
            listed = ops.items(reply.parts[-1])
            if all(item.key != key for item in listed):
                break
        *late, everyone = reply.parts[-len(reads) :]
        self._last_listed = ops.items(everyone)
        if any(map(ops.counted, late)):
            migrating.move_late_writes(self._table)
        return self._table.read(lambda snapshot: self._roster(snapshot, node.queues, soon))

    def _roster(self, snapshot: Snapshot, queues: Sequence[str], soon: float) -> Roster:
        now, due = self._clock.earliest(), self._keys.due

        def due_soon(runs: Sequence[str]) -> list[Span]:
            return [layout.between(run, -math.inf, now + soon) for run in runs]

        vacant = self._vacancies(snapshot, queues)
        spans = [Span.under(due[FOLDERS[state]]) for state in SWEPT]
        expiring = due_soon([self._keys.expiring_jobs[FOLDERS[state]] for state in NOT_FAILED])
        spans += expiring + due_soon(vacant.prefixes(due, queues))
        reads = [ops.scan(Span.under(self._keys.tables[PausedQueue]))]
        pauses, *pages = map(ops.items, snapshot.read(reads + [ops.scan(s, 1) for s in spans]))
        held = {state: page[0].key for state, page in zip(SWEPT, pages, strict=False) if page}
        if (first := held.get(State.HELD_UNTIL_DUE)) and layout.time_of(first) > now + soon:
            runs = snapshot.runs([due[FOLDERS[State.HELD_UNTIL_DUE]]])  # those of other queues
            if not any(snapshot.scan(due_soon(runs), 1)):
                del held[State.HELD_UNTIL_DUE]
        paused = dict(layout.load_row(PausedQueue, item) for item in pauses)
        found = pages[len(SWEPT) :]
        expires, unowned = any(found[: len(expiring)]), any(found[len(expiring) :])
        return Roster(now, vacant.nodes, unowned, frozenset(held), paused, expiring=expires)

    def _vacancies(self, snapshot: Snapshot, queues: Sequence[str]) -> Vacancies:
        """The dead are found in the gaps between the runs of those who were alive of late."""
        # Before the first read, so that nobody in `alive` is newer than the snapshot.
        alive = {layout.last_part(item.key) for item in self._last_listed}
        roots = [f"{self._keys.due[f]}{queue}/" for f in (READY, RUNNING) for queue in queues]
        known = [f"{root}{owner}/" for root in roots for owner in (NOBODY, *alive)]
        gaps = [gap for root in roots for gap in gaps_in(root, known)]
        listed, *sizes = snapshot.read([self._everyone(), *map(ops.count, gaps)])
        runs = snapshot.runs_in([gap for gap, n in zip(gaps, sizes, strict=True) if ops.counted(n)])
        nodes = _nodes(ops.items(listed))
        owners = alive | {run.split("/")[-2] for run in runs}
        return Vacancies(nodes, owners - {n.id for n in nodes}, {n.id for n in nodes if n.stopping})

    def _everyone(self) -> ops.Op:
        return ops.scan(Span.under(self._keys.nodes))

    def take(self, owner: str, queue: str, which: Search, limit: int) -> list[Timer]:
        """Go on past the jobs that a peer took first: a short answer means that none is left."""

        def look(snapshot: Snapshot) -> Candidates:
            if isinstance(which, Unowned):
                return self._unowned(snapshot, queue, which, count)
            if isinstance(which, Urgent | Low):
                return self._by_priority(snapshot, queue, count, low=isinstance(which, Low))
            return self._overdue(snapshot, owner, queue, which, count)

        def rule(job: Job) -> Edit | None:
            if not (job.state is State.READY and job.queue == queue and may_take(job)):
                return None
            crashes = job.crashes + job.running
            return Edit(job, {"owner": owner, "captured_at": None, "crashes": crashes})

        taken: list[Timer] = []
        passed_over: set[str] = set()
        while len(taken) < limit:
            count = limit - len(taken) + len(passed_over) + _SPARES
            ids, may_take = self._table.read(look)
            passed_over &= set(ids)
            fresh = [job_id for job_id in ids if job_id not in passed_over]
            while fresh and (room := limit - len(taken)):
                tried, fresh = fresh[:room], fresh[room:]
                taken += [stored.job.timer for stored in self._table.change(tried, rule)]
                passed_over.update(tried)
            if len(ids) < count:
                break
        if isinstance(which, Overdue):
            self._disown_the_dead(queue, limit)
        return sorted(set(taken))

    def _unowned(self, snapshot: Snapshot, queue: str, span: Unowned, count: int) -> Candidates:
        vacant, since, until = self._vacancies(snapshot, [queue]), span.since, span.until

        def first_ids(runs: Sequence[str], limit: int) -> list[str]:
            return snapshot.first_ids((layout.between(run, since, until) for run in runs), limit)

        runs, limit = vacant.prefixes(self._keys.due, [queue]), count
        ids = first_ids(runs, limit)
        low_runs = span.skip_low and self._ranked_runs(snapshot, vacant, queue, low=True)
        while low_runs:  # an entry by due time does not show its priority
            low = set(first_ids(low_runs, limit))
            if len(usual := [i for i in ids if i not in low]) >= count or len(ids) < limit:
                ids = usual[:count]
                break
            limit *= 4
            ids = first_ids(runs, limit)
        return ids, lambda job: vacant.cover(job) and since <= job.run_at <= until

    def _by_priority(self, snapshot: Snapshot, queue: str, count: int, *, low: bool) -> Candidates:
        now, vacant = self._clock.earliest(), self._vacancies(snapshot, [queue])
        runs = self._ranked_runs(snapshot, vacant, queue, low=low)
        pages = snapshot.scan((layout.between(run, -math.inf, now) for run in runs), count)
        keys = sorted((key for page in pages for key in page), key=lambda k: k.split("/")[-2:])
        ids = [layout.id_of(key) for key in keys[:count]]
        return ids, lambda job: vacant.cover(job) and job.run_at <= now

    def _ranked_runs(
        self, snapshot: Snapshot, vacant: Vacancies, queue: str, *, low: bool
    ) -> list[str]:
        runs = snapshot.runs(vacant.prefixes(self._keys.urgent, [queue]))
        return [run for run in runs if (int(run.split("/")[-2]) > MAX_PRIORITY) == low]

    def _overdue(
        self, snapshot: Snapshot, owner: str, queue: str, ages: Overdue, count: int
    ) -> Candidates:
        now = self._clock.earliest()

        def is_overdue(job: Job) -> bool:
            if job.owner in (None, owner):
                return False
            if job.captured_at is None:
                return job.run_at < now - ages.waiting
            return job.captured_at < now - ages.captured

        waiting, running = (f"{self._keys.due[folder]}{queue}/" for folder in (READY, RUNNING))
        spared = [f"{root}{who}/" for root in (waiting, running) for who in (NOBODY, owner)]
        runs = snapshot.runs([waiting, running], spared)
        until = now - ages.waiting
        late = [layout.between(run, -math.inf, until) for run in runs if run.startswith(waiting)]
        # No entry holds the time of a capture, which keeps renewals cheap. Captures are few.
        captured = snapshot.scan(Span.under(run) for run in runs if run.startswith(running))
        ids = snapshot.first_ids(late, count) + [layout.id_of(k) for run in captured for k in run]
        timers = sorted(s.job.timer for s in snapshot.stored(ids) if is_overdue(s.job))
        return [timer.id for timer in timers[:count]], is_overdue

    def _disown_the_dead(self, queue: str, limit: int) -> None:
        """Without this, each restart would leave a run of far-off jobs for heartbeats to read."""

        def look(snapshot: Snapshot) -> tuple[set[str], list[str]]:
            dead = self._vacancies(snapshot, [queue]).dead
            runs = (f"{self._keys.due[READY]}{queue}/{owner}/" for owner in dead)
            pages = snapshot.scan(map(Span.under, runs), limit)
            shortest_first = (key for page in sorted(pages, key=len) for key in page)
            return dead, [layout.id_of(key) for key in shortest_first][:limit]

        def disown(job: Job) -> Edit | None:
            return Edit(job, {"owner": None}) if job.owner in dead and not job.running else None

        dead, ids = self._table.read(look)
        self._table.change(ids, disown)


def _nodes(items: Sequence[Item]) -> list[Node]:
    return [layout.load_row(Node, item) for item in items]
