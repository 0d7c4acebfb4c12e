"""The `Store` interface on etcd."""

from __future__ import annotations

import contextlib
import functools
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
    R,
    Search,
    Store,
    Transaction,
    Unowned,
    View,
)
from mistral_sched.stores.etcd import address, layout, migrating, ops, search
from mistral_sched.stores.etcd.client import Client, Compacted
from mistral_sched.stores.etcd.layout import MAY_BE_LONG, READY, RUNNING
from mistral_sched.stores.etcd.notifier import EtcdNotifier
from mistral_sched.stores.etcd.ops import END, Span
from mistral_sched.stores.etcd.owners import Owners
from mistral_sched.stores.etcd.snapshot import Snapshot, loaded
from mistral_sched.stores.etcd.table import Table, Txn
from mistral_sched.stores.etcd.view import EtcdView
from mistral_sched.stores.queries import Filter, JobCounts, Lookup, Order, Page, Position

_CAPTURE_BYTES = 2**22
_ROOM_TO_RUN = 32 * 1024  # bytes beside a schedule's arguments: for a run's fields, or its last run
_PURGE_STEP = 100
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
        self._owners = Owners(self._table, self.clock)
        self.max_edits = self._table.max_conditions
        self.notifier = EtcdNotifier(self._client, self._keys.hints)
        self.session_locks = None
        self.url = Secret(connection)
        self.connector = lambda: None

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
        jobs = self._table.read(lambda view: view.whole(captured, Call._fields, _CAPTURE_BYTES))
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
        return self._owners.take(owner, queue, which, limit)

    def claim(self, owner: str, queue: str, which: Unowned, limit: int) -> list[Job]:
        ids = [timer.id for timer in self.take(owner, queue, which, limit)]
        return self.capture(owner, ids, math.inf) if ids else []

    def give_up(self, owner: str, ids: Sequence[str]) -> set[str]:
        def rule(job: Job) -> Edit | None:
            return Edit(job, {"owner": None}) if job.owner == owner and not job.running else None

        return {stored.job.id for stored in self._table.change(ids, rule)}

    def decide(self, locks: Collection[str], plan: Callable[[View], Changes]) -> None:
        for _ in self._client.attempts():
            with contextlib.suppress(Compacted):
                view = EtcdView(Snapshot(self._client, self._keys))
                changes = plan(view)
                self._refuse_if_runs_cannot_fit(changes.put)
                txn = view.transaction(locks, changes)
                if txn and (not txn.writes or self._table.commit(txn)):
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
            for entries in batched(page[:limit], _PURGE_STEP)
        )

    def _purge(self, kind: type[Row | Finished], entries: Sequence[str], now: float) -> int:
        """An entry may be out of date. It then goes, and its row stays."""
        txns: dict[str, Txn] = {}
        for entry in entries:
            txns.setdefault(unquote(layout.id_of(entry)), Txn(self._keys)).writes[entry] = None
        rows, revision = self._table.read(lambda view: (view.rows(kind, txns), view.revision))
        expired = {row[0]: row for row in rows if _has_expired(row, now)}
        for key, txn in txns.items():
            txn.conditions.append(ops.unchanged_since(self._keys.row(kind, key), revision))
            if key in expired:
                txn.delete(expired[key])
        made = self._table.commit_each(txns.values())
        return sum(done and key in expired for key, done in zip(txns, made, strict=True))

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
            jobs, span = self._table.read(functools.partial(_calls_in, span))
            yield jobs

    def exists(self, where: Filter, tx: Transaction = None) -> bool:
        return self._table.read(lambda snapshot: search.exists(snapshot, where))

    def count(self, where: Filter, max_rows: int | None = None) -> JobCounts:
        now = self.clock.earliest()
        return self._table.read(lambda snapshot: search.count(snapshot, where, max_rows, now))

    def history(self, lookup: Lookup, limit: int) -> list[Finished]:
        now = self.clock.earliest()
        return self._table.read(lambda snapshot: search.history(snapshot, lookup, limit, now))

    def steps(
        self,
        job_id: str,
        kind: StepKind | None = None,
        prefix: str = "",
        limit: int | None = None,
        tx: Transaction = None,
    ) -> list[Step]:
        start = self._keys.steps(job_id, kind, prefix)
        return self._table.read(lambda snapshot: search.steps(snapshot, start, limit or math.inf))

    def read(self, kind: type[R], keys: Collection[str] | None = None) -> list[R]:
        return self._table.read(lambda snapshot: EtcdView(snapshot).read(kind, keys))

    # Nodes.

    def register(self, node: Node) -> None:
        self._owners.register(node)

    def heartbeat(self, node: Node, soon: float, since: float = -math.inf) -> Roster:
        return self._owners.heartbeat(node, soon)

    def nodes(self) -> list[Node]:
        return self._owners.nodes()

    def remove_node(self, node_id: str, heartbeat_at: float | None = None) -> bool:
        return self._owners.remove(node_id, heartbeat_at)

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


def _calls_in(span: Span, snapshot: Snapshot) -> tuple[list[Job], Span | None]:
    """The first jobs, and what is left of the span."""
    items = snapshot.items([ops.scan(span, _CALLS_AT_ONCE)])
    jobs = [stored for stored in loaded(items, layout.load_job) if not stored.job.tick]
    whole = snapshot.whole(jobs, Call._fields, _CAPTURE_BYTES)
    return whole, span.after(items[-1].key) if items else None


def _has_expired(row: Row | Finished, now: float) -> bool:
    expires_at: float | None = getattr(row, "expires_at", None)
    return expires_at is not None and expires_at <= now
