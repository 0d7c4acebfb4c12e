"""The engines, and whose jobs are free to take."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from mistral_sched.clock import StoreClock
from mistral_sched.controls import LIMITED
from mistral_sched.records import Node, Roster
from mistral_sched.stores.base import Registry
from mistral_sched.stores.etcd import layout, ops
from mistral_sched.stores.etcd.layout import LIVE, NOBODY, PARKED, Record, Shelf
from mistral_sched.stores.etcd.ops import Item, Span
from mistral_sched.stores.etcd.snapshot import Snapshot, gaps_in
from mistral_sched.stores.etcd.table import Table


class Vacancies(NamedTuple):
    """The owners whose jobs may be adopted.

    An engine registers before it owns a job, and never comes back under the same id. So an owner
    that was seen in or before a snapshot, and has no entry there, is dead for good.
    """

    nodes: list[Node]
    dead: set[str]
    stopping: set[str]

    def cover(self, job: Record) -> bool:
        if job.shelf is Shelf.WAITING and (job.owner is None or job.owner in self.stopping):
            return True
        return job.shelf in LIVE and job.owner in self.dead

    def prefixes(self, index: dict[Shelf, str], queues: Sequence[str]) -> list[str]:
        owners = {Shelf.WAITING: {NOBODY, *self.dead, *self.stopping}, Shelf.RUNNING: self.dead}
        return [f"{index[s]}{q}/{owner}/" for s in LIVE for q in queues for owner in owners[s]]


class EtcdRegistry(Registry):
    def __init__(self, table: Table, clock: StoreClock) -> None:
        self._table = table
        self._client = table.client
        self._keys = table.keys
        self._clock = clock
        self._last_listed: list[Item] = []  # as of the last heartbeat; it only saves reads

    def register(self, node: Node) -> None:
        now, key = self._clock.earliest(), self._keys.nodes + node.id
        value = json.dumps(node._replace(started_at=now, heartbeat_at=now))
        self._client.write([ops.put(key, value)], [ops.unchanged(key, 0)])

    def heartbeat(self, node: Node, soon: float) -> Roster:
        everyone = self._everyone()
        key, listed = self._keys.nodes + node.id, self._last_listed
        for _ in self._client.attempts():
            if mine := [item for item in listed if item.key == key]:
                touched = _node(mine[0])._replace(
                    heartbeat_at=self._clock.earliest(), stopping=node.stopping, report=node.report
                )
                writes = [ops.put(key, json.dumps(touched)), everyone]
                reply = self._client.write(writes, [ops.unchanged(key, mine[0].revision)])
                if reply.succeeded:
                    listed = ops.items(reply.parts[1])
                    break
            reply = self._client.read([everyone])
            listed = ops.items(reply.parts[0])
            if all(item.key != key for item in listed):
                break
        self._last_listed = listed
        return self._table.view(lambda snapshot: self._roster(snapshot, node.queues, soon))

    def _roster(self, snapshot: Snapshot, queues: Sequence[str], soon: float) -> Roster:
        now, due = self._clock.earliest(), self._keys.due
        vacant = self.vacancies(snapshot, queues)
        runs = vacant.prefixes(due, queues)
        spans = [layout.between(run, 0, now + soon) for run in runs]
        parked = [Span.under(due[shelf]) for shelf in PARKED]
        admission = [Span.under(due[shelf] + LIMITED) for shelf in LIVE]
        admission.append(layout.between(self._keys.notes_due, 0, now + soon))
        pages = iter(snapshot.scan([*spans, *parked, *admission], 1))
        found = [any([next(pages) for _ in group]) for group in (spans, parked, admission)]  # noqa: C419
        return Roster(now, vacant.nodes, found[0], False, found[1], found[2])

    def vacancies(self, snapshot: Snapshot, queues: Sequence[str]) -> Vacancies:
        """The dead are found in the gaps between the runs of those who were alive of late."""
        # Before the first read, so that nobody in `alive` is newer than the snapshot.
        alive = {item.key.removeprefix(self._keys.nodes) for item in self._last_listed}
        roots = [f"{self._keys.due[shelf]}{queue}/" for shelf in LIVE for queue in queues]
        known = [f"{root}{owner}/" for root in roots for owner in (NOBODY, *alive)]
        gaps = [gap for root in roots for gap in gaps_in(root, known)]
        listed, *sizes = snapshot.read([self._everyone(), *map(ops.count, gaps)])
        runs = snapshot.runs_in([gap for gap, n in zip(gaps, sizes, strict=True) if ops.counted(n)])
        nodes = [_node(item) for item in ops.items(listed)]
        owners = alive | {run.split("/")[-2] for run in runs}
        return Vacancies(nodes, owners - {n.id for n in nodes}, {n.id for n in nodes if n.stopping})

    def nodes(self) -> list[Node]:
        return [_node(item) for item in ops.items(self._client.read([self._everyone()]).parts[0])]

    def _everyone(self) -> ops.Op:
        return ops.scan(Span.under(self._keys.nodes))

    def evict(self, node: Node) -> bool:
        item = self._table.snapshot().item(self._keys.nodes + node.id)
        if item is None or _node(item).heartbeat_at != node.heartbeat_at:
            return False
        unchanged = ops.unchanged(item.key, item.revision)
        return self._client.write([ops.delete(item.key)], [unchanged]).succeeded

    def unregister(self, node_id: str) -> None:
        self._client.write([ops.delete(self._keys.nodes + node_id)])


def _node(item: Item) -> Node:
    node = Node(*json.loads(item.value)[: len(Node._fields)])
    return node._replace(queues=tuple(node.queues))
