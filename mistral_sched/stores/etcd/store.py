"""The `Store` interface on etcd."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from urllib.parse import unquote

from mistral_sched.batches import batched
from mistral_sched.clock import Clock, StoreClock
from mistral_sched.config.settings import Settings
from mistral_sched.errors import InvalidJob
from mistral_sched.records import (
    Call,
    Edit,
    Finished,
    Job,
    Node,
    Roster,
    Row,
    Schedule,
    Secret,
    State,
    Step,
    StepKind,
    Timer,
    new_ids,
)
from mistral_sched.stores.base import (
    NO_SESSIONS,
    Changes,
    Diagnosis,
    Overdue,
    R,
    Search,
    Store,
    Transaction,
    Unowned,
    View,
)
from mistral_sched.stores.etcd import address, layout, migrating, ops, owners, search
from mistral_sched.stores.etcd.client import Client
from mistral_sched.stores.etcd.layout import MAY_BE_LONG, READY, RUNNING
from mistral_sched.stores.etcd.notifier import EtcdNotifier
from mistral_sched.stores.etcd.ops import END, Item, Span
from mistral_sched.stores.etcd.snapshot import Snapshot, loaded
from mistral_sched.stores.etcd.table import Table, Txn
from mistral_sched.stores.etcd.view import EtcdView
from mistral_sched.stores.queries import Filter, JobCounts, Lookup, Order, Page, Position

_CAPTURE_BYTES = 2**22
_ROOM_TO_RUN = 32 * 1024  # bytes beside a schedule's arguments: for a run's fields, or its last run
_SPARES = 32  # peers go for the same jobs, and another search costs more than these do
_CALLS_AT_ONCE = 5000


class EtcdStore(Store):
    migrations = migrating.EtcdMigrations
    joins_transactions = False

    def __init__(self, connection: str, settings: Settings, clock: Clock | None = None) -> None:
        where = address.parse(connection)
        self._client = Client(where, settings.store_timeout, migrating.require_current)
        self._table = Table(self._client)
        self._keys = self._table.keys
        self.clock = StoreClock(clock or time)  # etcd has none to offer
        self.max_edits = self._table.max_conditions
        self.notifier = EtcdNotifier(self._client, self._keys.hints)
        self.session_locks = None
        self.url = Secret(connection)
        self.connector = lambda: None
        self._listed: dict[str, Item] = {}  # the nodes at the last heartbeat, which saves reads

    # Writing jobs.

    def insert(
        self, jobs: Sequence[Job], tx: Transaction = None, *, if_key_unused: bool = False
    ) -> bool:
        if if_key_unused:
            return False
        txn = Txn(self._keys)
        for job in jobs:
            txn.insert(job)
        return self._table.commit(txn)

    def capture(
        self, owner: str, ids: Sequence[str], ahead: float, *, from_anyone: bool = False
    ) -> list[Job]:
        def rule(job: Job) -> Edit | None:
            now, waits = self.clock.earliest(), not job.running
            ours = job.owner == owner or (from_anyone and waits)
            if not (ours and job.state is State.READY and job.run_at - ahead <= now):
                return None
            counts = {"token": job.token + waits, "attempt": job.attempt + waits}
            return Edit(job, {"owner": owner, "captured_at": now, **counts})

        captured = self._table.change(ids, rule)
        jobs = self._table.read(Snapshot.whole, captured, Call._fields, _CAPTURE_BYTES)
        for job in jobs:
            job.error = job.errors = job.progress = None
        return jobs

    def renew(self, jobs: Sequence[Job]) -> dict[str, bool]:
        versions = {job.id: job.version for job in jobs}

        def rule(job: Job) -> Edit | None:
            held = job.running and job.version == versions[job.id]
            return Edit(job, {"captured_at": self.clock.earliest()}) if held else None

        return {job.id: job.cancelled for job, *_ in self._table.change(versions, rule)}

    def change(
        self, edits: Sequence[Edit], tx: Transaction = None, *, wait: bool = False
    ) -> set[str]:
        by_id = {edit.job.id: edit for edit in edits}

        def rule(job: Job) -> Edit | None:
            return by_id[job.id] if by_id[job.id].applies(job) else None

        return {stored.job.id for stored in self._table.change(by_id, rule)}

    def take(self, owner: str, queue: str, which: Search, limit: int) -> list[Timer]:
        """Go on past the jobs that a peer took first: a short answer means that none is left."""

        def look(snapshot: Snapshot) -> owners.Candidates:
            if isinstance(which, Overdue):
                return owners.overdue(snapshot, owner, queue, which, self.clock.earliest(), count)
            return self._vacancies(snapshot, queue).first(which, self.clock.earliest(), count)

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
            # Without this, each restart would leave a run of far-off jobs for heartbeats to read.
            left = self._table.read(lambda s: self._vacancies(s, queue).left_by_the_dead(limit))
            self._disown(*left)
        return sorted(set(taken))

    def claim(self, owner: str, queue: str, which: Unowned, limit: int) -> list[Job]:
        ids = [timer.id for timer in self.take(owner, queue, which, limit)]
        return self.capture(owner, ids, math.inf) if ids else []

    def give_up(self, owner: str, ids: Sequence[str]) -> set[str]:
        return self._disown(ids, lambda job: job.owner == owner and not job.running)

    def _disown(self, ids: Sequence[str], may: Callable[[Job], bool]) -> set[str]:
        left = self._table.change(ids, lambda job: Edit(job, {"owner": None}) if may(job) else None)
        return {stored.job.id for stored in left}

    def decide(self, locks: Collection[str], plan: Callable[[View], Changes]) -> None:
        def look(snapshot: Snapshot) -> Txn | None:
            changes = plan(view := EtcdView(snapshot))
            self._refuse_if_runs_cannot_fit(changes.put)
            return view.transaction(locks, changes)

        for _ in self._client.attempts():
            if (txn := self._table.read(look)) and (not txn.writes or self._table.commit(txn)):
                return

    def _refuse_if_runs_cannot_fit(self, rows: Sequence[object]) -> None:
        most = self._table.max_bytes - _ROOM_TO_RUN
        for row in rows:
            if isinstance(row, Schedule) and len(row.arguments or "") > most:
                raise InvalidJob(
                    f"the schedule's arguments take {len(row.arguments or '')} bytes, and etcd "
                    f"has room for {most} (max_request_bytes); pass a reference to the data"
                )

    def purge(self, limit: int) -> int:
        now, runs = self.clock.earliest(), self._keys.expiring
        spans = [layout.between(run, -math.inf, now) for run in runs.values()]
        pages = self._table.read(lambda snapshot: snapshot.scan(spans, limit))
        return sum(
            self._purge(kind, entries, now)
            for kind, page in zip(runs, pages, strict=True)
            for entries in batched(page[:limit], self.max_edits)
        )

    def _purge(self, kind: type[Row | Finished], entries: Sequence[str], now: float) -> int:
        """An entry may be out of date. It then goes, and its row stays."""
        keys = {unquote(layout.id_of(entry)) for entry in entries}
        rows, revision = self._table.read(lambda view: (view.rows(kind, keys), view.revision))
        txn = Txn(self._keys)
        txn.conditions = [ops.unchanged_since(self._keys.row(kind, key), revision) for key in keys]
        txn.writes = dict.fromkeys(entries)
        for row in (expired := [row for row in rows if layout.expiry_of(row) <= now]):
            txn.delete(row)
        return len(expired) if self._table.commit(txn) else 0

    # Reading.

    def timers(self, owner: str, queue: str, after: Timer, until: float, limit: int) -> list[Timer]:
        start, end = layout.entry(after.run_at, after.id) + "\0", layout.entry(until, END)
        runs = [f"{self._keys.due[folder]}{queue}/{owner}/" for folder in (READY, RUNNING)]
        spans = [Span(run + start, run + end) for run in runs if start < end]
        found = self._table.read(lambda view: view.stored(view.first_ids(spans, limit)))
        return [stored.job.timer for stored in found]

    def get(
        self, ids: Collection[str], tx: Transaction = None, *, whole: bool = False
    ) -> list[Job]:
        def look(snapshot: Snapshot) -> list[Job]:
            found = self._table.remember(snapshot.stored(dict.fromkeys(ids)))
            return snapshot.whole(found, MAY_BE_LONG if whole else ())

        return self._table.read(look)

    def find(
        self,
        where: Filter,
        limit: int | None,
        tx: Transaction = None,
        *,
        order: Order = "run_at",
        reverse: bool = False,
        after: Position | None = None,
        max_rows: int | None = None,
        whole: bool = False,
    ) -> Page:
        def look(snapshot: Snapshot) -> Page:
            most = math.inf if limit is None else limit
            found, position = search.find(
                snapshot, where, most, order, reverse=reverse, after=after, max_rows=max_rows
            )
            self._table.remember(found)
            return Page(snapshot.whole(found, MAY_BE_LONG if whole else ()), position)

        return self._table.read(look)

    def calls(self) -> Iterator[list[Job]]:
        span: Span | None = Span.under(self._keys.jobs)
        while span:
            jobs, span = self._table.read(_calls_in, span)
            yield jobs

    def exists(self, where: Filter, tx: Transaction = None) -> bool:
        return self._table.read(search.exists, where)

    def count(self, where: Filter, max_rows: int | None = None) -> JobCounts:
        return self._table.read(search.count, where, max_rows, self.clock.earliest())

    def history(self, lookup: Lookup, limit: int) -> list[Finished]:
        return self._table.read(search.history, lookup, limit, self.clock.earliest())

    def steps(
        self,
        job_id: str,
        kind: StepKind | None = None,
        prefix: str = "",
        limit: int | None = None,
        tx: Transaction = None,
        *,
        token: int | None = None,
    ) -> list[Step]:
        def read(snapshot: Snapshot) -> list[Step]:
            if token is not None and not any(
                each.job.running and each.job.token == token for each in snapshot.stored([job_id])
            ):
                return []
            return search.steps(snapshot, self._keys.steps(job_id, kind, prefix), limit or math.inf)

        return self._table.read(read)

    def read(self, kind: type[R], keys: Collection[str] | None = None) -> list[R]:
        return self._table.read(Snapshot.rows, kind, keys)

    # Nodes.

    def register(self, node: Node) -> None:
        now, key = self.clock.earliest(), self._keys.nodes + node.id
        value = layout.dump_row(node._replace(started_at=now, heartbeat_at=now))
        self._client.write([ops.put(key, value)], [ops.unchanged(key, 0)])

    def heartbeat(self, node: Node, soon: float, since: float = -math.inf) -> Roster:
        key, reply = self._keys.nodes + node.id, None
        reads = [ops.count(Span.under(folder)) for folder in self._keys.older]
        reads.append(ops.scan(Span.under(self._keys.nodes)))
        if item := self._listed.get(node.id) or self._client.get(key):
            touched = layout.load_row(Node, item)._replace(
                heartbeat_at=self.clock.earliest(), stopping=node.stopping, report=node.report
            )
            writes = [ops.put(key, layout.dump_row(touched)), *reads]
            reply = self._client.write(writes, [ops.exists(key)], reads)
        reply = reply or self._client.read(reads)
        self._listed = {layout.last_part(item.key): item for item in reply.items}
        if any(map(ops.counted, reply.parts[-len(reads) : -1])):
            migrating.old_layout().move_late_writes(self._table)
        now = self.clock.earliest()
        return self._table.read(lambda view: self._vacancies(view, *node.queues).roster(now, soon))

    def nodes(self) -> list[Node]:
        listed = self._client.read([ops.scan(Span.under(self._keys.nodes))])
        return [layout.load_row(Node, item) for item in listed.items]

    def remove_node(self, node_id: str, heartbeat_at: float | None = None) -> bool:
        condition = ops.exists(key := self._keys.nodes + node_id)
        if heartbeat_at is not None:
            item = self._client.get(key)
            if not item or layout.load_row(Node, item).heartbeat_at != heartbeat_at:
                return False
            condition = ops.unchanged(key, item.revision)
        return self._client.write([ops.delete(key)], [condition]).succeeded

    def _vacancies(self, snapshot: Snapshot, *queues: str) -> owners.Vacancies:
        return owners.Vacancies(snapshot, queues, self._listed)

    # The connection.

    def after_commit(self, tx: Transaction, callback: Callable[[], None]) -> None:
        raise InvalidJob(NO_SESSIONS)

    def is_conflict(self, error: BaseException) -> bool:
        return False

    def check(self, *, writable: bool = False) -> Diagnosis:
        if writable:
            self.remove_node(new_ids(1)[0])
        reply = self._client.read([ops.get(self._keys.version)])
        return Diagnosis(self._client.address.prefix, reply.cluster_id)

    def close(self) -> None:
        self.notifier.close()
        self._client.close()


def _calls_in(snapshot: Snapshot, span: Span) -> tuple[list[Job], Span | None]:
    """The first jobs, and what is left of the span."""
    items = snapshot.items([ops.scan(span, _CALLS_AT_ONCE)])
    jobs = [stored for stored in loaded(items, layout.load_job) if not stored.job.tick]
    whole = snapshot.whole(jobs, Call._fields, _CAPTURE_BYTES)
    return whole, span.after(items[-1].key) if items else None
