"""The ways in which a job changes hands."""

from __future__ import annotations

from collections.abc import Callable, Collection

from mistral_sched.clock import StoreClock
from mistral_sched.controls import LIMITED, queue_of
from mistral_sched.records import Claimant, Timer
from mistral_sched.stores.etcd import layout
from mistral_sched.stores.etcd.layout import LIVE, NOBODY, Record, Shelf
from mistral_sched.stores.etcd.ops import Span
from mistral_sched.stores.etcd.registry import EtcdRegistry
from mistral_sched.stores.etcd.snapshot import Snapshot
from mistral_sched.stores.etcd.table import Decision, Table

_SPARES = 32  # peers go for the same jobs, and another search costs more than these do

Candidates = tuple[list[str], Callable[[Record], Decision]]
"""Ids from the indexes, the best first, and what to do with each if it is still eligible."""


class Takeovers:
    def __init__(self, table: Table, registry: EtcdRegistry, clock: StoreClock) -> None:
        self._table = table
        self._keys = table.keys
        self._registry = registry
        self._clock = clock

    def adopt(self, me: Claimant, since: float, until: float, limit: int) -> list[Timer]:
        def look(snapshot: Snapshot, count: int) -> Candidates:
            vacant = self._registry.vacancies(snapshot, [me.queue])
            runs = vacant.prefixes(self._keys.due, [me.queue])
            ids = snapshot.first((layout.between(run, since, until) for run in runs), count)
            return ids, _taking(me, lambda job: vacant.cover(job) and since <= job.run_at <= until)

        return self._take(look, limit)

    def adopt_urgent(self, me: Claimant, limit: int) -> list[Timer]:
        def look(snapshot: Snapshot, count: int) -> Candidates:
            now, vacant = self._clock.earliest(), self._registry.vacancies(snapshot, [me.queue])
            runs = snapshot.runs(vacant.prefixes(self._keys.urgent, [me.queue]))
            pages = snapshot.scan((layout.between(run, 0, now) for run in runs), count)
            keys = sorted((key for page in pages for key in page), key=lambda k: k.split("/")[-2:])
            ids = [layout.id_of(key) for key in keys[:count]]
            return ids, _taking(me, lambda job: vacant.cover(job) and job.run_at <= now)

        return self._take(look, limit)

    def steal(self, me: Claimant, expiry: float, overdue: float, limit: int) -> list[Timer]:
        now = self._clock.earliest()

        def forfeit(job: Record) -> bool:
            if job.owner in (None, me.owner):
                return False
            if job.captured_at is None:
                return job.run_at < now - overdue
            return job.captured_at < now - expiry

        def look(snapshot: Snapshot, count: int) -> Candidates:
            waiting, running = (f"{self._keys.due[shelf]}{me.queue}/" for shelf in LIVE)
            spared = [f"{root}{o}/" for root in (waiting, running) for o in (NOBODY, me.owner)]
            runs = snapshot.runs([waiting, running], spared)
            late = [
                layout.between(run, 0, now - overdue) for run in runs if run.startswith(waiting)
            ]
            # No entry holds the time of a capture, which keeps renewals cheap. Captures are few.
            held = snapshot.scan((Span.under(run) for run in runs if run.startswith(running)), 0)
            ids = [*snapshot.first(late, count), *(layout.id_of(k) for run in held for k in run)]
            timers = sorted(job.timer for job in snapshot.records(ids) if forfeit(job))
            return [timer.id for timer in timers[:count]], _taking(me, forfeit)

        self._disown_the_dead(me.queue, limit)
        return self._take(look, limit)

    def _disown_the_dead(self, queue: str, limit: int) -> None:
        """Or each restart would leave a run of far-off jobs that every heartbeat has to look at."""

        def look(snapshot: Snapshot) -> tuple[set[str], list[str]]:
            dead = self._registry.vacancies(snapshot, [queue]).dead
            runs = (f"{self._keys.due[Shelf.WAITING]}{queue}/{owner}/" for owner in dead)
            pages = snapshot.scan(map(Span.under, runs), limit)
            shortest_first = (key for page in sorted(pages, key=len) for key in page)
            return dead, [layout.id_of(key) for key in shortest_first][:limit]

        def disown(job: Record) -> Decision:
            orphan = job.shelf is Shelf.WAITING and job.owner in dead
            return job._replace(owner=None) if orphan else None

        dead, ids = self._table.view(look)
        self._table.change(ids, disown)

    def revive(self, me: Claimant, skip: Collection[str], limit: int) -> list[Timer]:
        def decide(job: Record) -> Decision:
            if job.shelf is not Shelf.UNLOADABLE:
                return None
            shelf = Shelf.UNSETTLED if '"if_waiting":' in (job.controls or "") else job.entering
            owner = me.owner if shelf is Shelf.WAITING else None
            return job._replace(shelf=shelf, owner=owner, error=None, failed_at=None)

        def look(snapshot: Snapshot, count: int) -> Candidates:
            root, skipped = self._keys.due[Shelf.UNLOADABLE], set(map(layout.segment, skip))
            parts = (
                run.rsplit("/", 3) for run in snapshot.runs([f"{root}{me.queue}/", root + LIMITED])
            )
            runs = [
                f"{root}{line}/{function}/"
                for _, line, function, _ in parts
                if queue_of(line) == me.queue and f"{function}/" not in skipped
            ]
            return snapshot.first(map(Span.under, runs), count), decide

        return self._take(look, limit)

    def _take(self, look: Callable[[Snapshot, int], Candidates], limit: int) -> list[Timer]:
        """Go on past the jobs that a peer took first: a short answer means that none is left."""
        taken: list[Timer] = []
        passed_over: set[str] = set()
        while len(taken) < limit:
            count = limit - len(taken) + len(passed_over) + _SPARES
            ids, decide = self._table.view(lambda snapshot: look(snapshot, count))  # noqa: B023
            passed_over &= set(ids)
            fresh = [job_id for job_id in ids if job_id not in passed_over]
            while fresh and (room := limit - len(taken)):
                tried, fresh = fresh[:room], fresh[room:]
                taken += [job.timer for job in self._table.change(tried, decide)]
                passed_over.update(tried)
            if len(ids) < count:
                break
        return sorted(set(taken))


def _taking(me: Claimant, eligible: Callable[[Record], bool]) -> Callable[[Record], Decision]:
    def decide(job: Record) -> Decision:
        if not eligible(job):
            return None
        crashes = job.crashes + (job.shelf is Shelf.RUNNING)
        return job.uncaptured()._replace(owner=me.owner, crashes=crashes)

    return decide
