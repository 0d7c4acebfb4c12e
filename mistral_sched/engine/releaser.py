"""The one loop that releases held jobs."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from mistral_sched.config.settings import Settings
from mistral_sched.engine import holds
from mistral_sched.errors import SchedulerError, StoreUnavailable
from mistral_sched.loop import Loop
from mistral_sched.records import Edit, Job, Roster, State
from mistral_sched.rules import limits
from mistral_sched.stores.base import Store
from mistral_sched.stores.queries import Filter, Order, Position

LOG = logging.getLogger(__name__)

_SWEEP_ORDER: dict[State, Order] = {
    State.HELD_NEW: "run_at",
    State.HELD_KEY: "key",
    State.HELD_LIMIT: "limit_name",
}
_PARENTS = (State.HELD_CHILDREN, State.CHILD_FAILED)
_FEW_PARENTS = 10
"""How many an ordinary heartbeat sweeps. Each costs two statements."""
_NOT_YET_DUE = Filter(states=(State.HELD_UNTIL_DUE,))
_START_LINGER = 0.05
"""By then a busy limit has been visited anyway, and its starts have gone along."""
_START_LINGER_WITHOUT_RATE = 1.0
_START_MARGIN = 0.005
"""Added to a start's time, which is read just before the call."""
_LOCKED_RETRY = 0.25
_PATIENCE, _MAX_PATIENCE = 2.0, 120.0
_STALLED_FOR = 15
"""For so many times the patience, a queue that left a slot unused goes after the others."""


@dataclasses.dataclass
class _Contest:
    """A full limit that several queues want."""

    patience: float = _PATIENCE
    check_at: float = -math.inf
    unused: set[tuple[str, int]] = dataclasses.field(default_factory=set)
    """The id and token of each job that had a slot, and still waited, at the last check."""
    stalled_at: dict[str, float] = dataclasses.field(default_factory=dict)


class Releaser(Loop):
    """It visits a key, a limit or a parent when one of its jobs changes, and when time makes room.

    Those events are kept in memory, so a crash may lose them. Sweeps make up for that: over all
    names when a node or a queue has come or gone, and otherwise over a few now and then.
    """

    def __init__(
        self,
        store: Store,
        settings: Settings,
        owner_for: holds.OwnerFor,
        notify_jobs_available: Callable[[Sequence[Job]], None],
        judge_parents: Callable[[Sequence[str]], tuple[set[str], set[str]]],
        *,
        sweeps: bool,
    ) -> None:
        """`judge_parents` returns the ids to judge next, and those that were locked."""
        super().__init__()
        self.watch_peers: Callable[[], None] = lambda: None
        """Called when another node may release, or has just released, a job for this one."""
        self._store = store
        self._clock = store.clock
        self._settings = settings
        self._owner_for = owner_for
        self._notify_jobs_available = notify_jobs_available
        self._judge_parents = judge_parents
        self._sweeps = sweeps
        self._lock = threading.Lock()
        self._keys: set[str] = set()
        self._locked_keys: set[str] = set()
        self._retry_keys_at = math.inf
        self._limits: dict[str, float] = {}
        self._parents: dict[str, float] = {}
        """When to visit each limit, and each parent."""
        self._starts: dict[str, list[limits.Start]] = {}
        self._next_due_at = math.inf
        self._contests: dict[str, _Contest] = {}
        self._queues: tuple[str, ...] | None = None
        self._nodes: set[str] = set()
        self._sweeps_wanted: deque[tuple[State, bool]] = deque()
        self._swept_to: dict[State, Position | None] = {}
        self._sweep_limits_at = -math.inf

    def note_changed(self, jobs: Sequence[Job]) -> None:
        """For jobs that have ended, or changed otherwise, given as they were before."""
        keys, names = holds.keys_to_settle(jobs), holds.limits_to_visit(jobs)
        parents = {job.parent for job in jobs if job.parent}
        if keys or names or parents:
            self._want(keys, names, parents)
            self.wake()

    def note_start(self, job: Job) -> None:
        """Call it just before a limited job's first line. It never waits for the store."""
        name, quota = job.limit_name or "", limits.quota_of(job)
        began = self._clock.local.monotonic()
        linger = _START_LINGER if quota and quota.rate else _START_LINGER_WITHOUT_RATE
        with self._lock:
            if (at := self._clock.latest() + linger) < self._limits.get(name, math.inf):
                self._limits[name] = at
                self.wake()
            # A clock that is moved by hand stands still between here and the call.
            margin = _START_MARGIN if self._clock.local.monotonic() > began else 0
            start = limits.Start(name, job.id, job.token, self._clock.latest() + margin)
            self._starts.setdefault(name, []).append(start)

    def sweep_parents(self) -> None:
        if self._sweeps:
            self._sweep(_PARENTS, whole=True)

    def expect(self, run_at: float) -> None:
        """A job is held until then."""
        with self._lock:
            if run_at < self._next_due_at:
                self._next_due_at = run_at
                self.wake()

    def on_heartbeat(self, roster: Roster) -> None:
        queues = holds.open_queues(roster.nodes, roster.paused)
        nodes = {node.id for node in roster.nodes}
        changed = (queues, nodes) != (self._queues, self._nodes)
        may_have_crashed = not self._nodes or bool(self._nodes - nodes)
        self._queues, self._nodes = queues, nodes
        if not (self._sweeps and roster.held):
            return
        if roster.held & {State.HELD_UNTIL_DUE, State.HELD_LIMIT} and len(nodes) > 1:
            self.watch_peers()
        if State.HELD_UNTIL_DUE in roster.held:
            self.expect(0)
        states = roster.held & _SWEEP_ORDER.keys()
        if changed or roster.now >= self._sweep_limits_at:
            self._sweep_limits_at = roster.now + self._settings.fixed_delay
        else:
            states -= {State.HELD_LIMIT}
        self._sweep(states, whole=changed)
        self._sweep(roster.held & {*_PARENTS}, whole=may_have_crashed)

    def release_due(self, queues: Iterable[str] | None = None) -> None:
        """Do everything now, in this thread. `queues` stand in for those of live engines."""
        self._queues = holds.read_open_queues(self._store) if queues is None else (*queues,)
        self._sweep(_SWEEP_ORDER, whole=True)
        self._want((), [*self._starts])
        self.expect(0)
        while self.run_once() == 0:
            self.expect(0)  # a key may have let through a job with a limit

    def run_once(self) -> float:
        if self._sweeps_wanted:
            self._sweep_page()
        if self._retry_keys_at <= self._clock.earliest():
            self._want(self._locked_keys, ())
            self._locked_keys, self._retry_keys_at = set(), math.inf
        if keys := self._take_keys():
            self._split_on_error(self._settle, keys, "keys")
        if parents := self._parents and self._take(self._parents, self._clock.earliest()):
            self._split_on_error(self._judge, parents, "parents")
        moved = self._next_due_at <= self._clock.earliest() and self._move_due_jobs()
        if names := self._take(self._limits, self._clock.earliest()):
            self._split_on_error(self._visit, names, "limits")
        if keys or parents or moved or names or self._sweeps_wanted:
            return 0
        with self._lock:
            visits = (*self._limits.values(), *self._parents.values())
            next_at = min([self._next_due_at, self._retry_keys_at, *visits])
        return max(next_at - self._clock.earliest(), 0)

    def finish(self) -> None:
        with contextlib.suppress(SchedulerError):  # peers sweep when this node has left
            while parents := self._take(self._parents, 0):
                self._judge(parents)
            while keys := self._take_keys():
                self._settle(keys)
            self._want((), [*self._starts])
            while names := self._take(self._limits, 0):
                self._visit(names)

    def _want(
        self, keys: Iterable[str] = (), limits: Iterable[str] = (), parents: Iterable[str] = ()
    ) -> None:
        with self._lock:
            self._keys.update(keys)
            self._limits.update(dict.fromkeys(limits, 0))
            self._parents.update(dict.fromkeys(parents, 0))

    def _take_keys(self) -> list[str]:
        with self._lock:
            count = min(len(self._keys), holds.names_per_step(self._store))
            return [self._keys.pop() for _ in range(count)]

    def _take(self, visits: dict[str, float], due_by: float) -> list[str]:
        """A name that is wanted again joins the end of the dict, so the names take turns."""
        with self._lock:
            names = [name for name, at in visits.items() if at <= due_by]
            for name in (names := names[: holds.names_per_step(self._store)]):
                del visits[name]
            return names

    def _split_on_error(
        self, step: Callable[[list[str]], None], names: list[str], kind: str
    ) -> None:
        """The fault may be one name's, and must not hold up the others."""
        try:
            step(names)
        except StoreUnavailable:
            self._want(**{kind: names})
            raise
        except SchedulerError as error:
            if len(names) == 1:
                LOG.warning("The jobs of %r stay held for now: %s", names[0], error)
                return
            self._split_on_error(step, names[: len(names) // 2], kind)
            self._split_on_error(step, names[len(names) // 2 :], kind)

    def _settle(self, keys: list[str]) -> None:
        step = holds.KeyStep(self._store, self._owner_for)
        try:
            step.run(keys)
        finally:
            if step.locked:
                self._locked_keys |= step.locked
                retry_at = self._clock.earliest() + _LOCKED_RETRY
                self._retry_keys_at = min(self._retry_keys_at, retry_at)
            with self._lock:
                for start in step.unused:
                    self._starts.setdefault(start.limit_name, []).append(start)
            gathering = [job.id for job in step.released if job.state is State.HELD_CHILDREN]
            self._want((), step.limits, gathering)
            self._notify_jobs_available(step.released)

    def _judge(self, parents: list[str]) -> None:
        again, locked = self._judge_parents(parents)
        with self._lock:
            for job_id in locked:
                self._parents.setdefault(job_id, self._clock.earliest() + _LOCKED_RETRY)
        self._want(parents=again)

    def _move_due_jobs(self) -> bool:
        """Make the jobs that have fallen due wait for their limits. Return whether any did."""
        with self._lock:
            self._next_due_at = math.inf
        store, now, next_at = self._store, self._clock.earliest(), 0.0
        try:
            page = store.find(_NOT_YET_DUE._replace(due_by=now), self._settings.batch_size)
            held = {"state": State.HELD_LIMIT}
            try:
                moved = store.change([Edit(job, held) for job in page.jobs]) if page.jobs else ()
            finally:  # a write that raises may have landed
                self._want((), [job.limit_name for job in page.jobs if job.limit_name])
            if page.next is None or not moved:
                later = store.find(_NOT_YET_DUE._replace(due_after=now), 1).jobs
                next_at = later[0].run_at if later else math.inf
                if len(moved) < len(page.jobs):
                    next_at = min(next_at, now + _LOCKED_RETRY)
            return bool(moved)
        finally:
            self.expect(next_at)

    def _visit(self, names: list[str]) -> None:
        if self._queues is None:
            self._queues = holds.read_open_queues(self._store)
        starts = {name: self._starts.get(name, [])[:] for name in names}
        reported = [start for name in names for start in starts[name]]
        step = holds.LimitStep(
            self._store, names, self._queues, self._owner_for, reported, self._stalled_at
        ).run()
        latest = self._clock.earliest() + self._settings.fixed_delay  # its first job may go
        with self._lock:
            for name, at in step.look_again_at.items():
                if unreported := self._starts.pop(name, [])[len(starts[name]) :]:
                    self._starts[name] = unreported
                if at < math.inf:
                    self._limits[name] = min(self._limits.get(name, latest), at)
        self._notify_jobs_available(step.released)
        if not (step.released or reported) and len(self._nodes) > 1:
            self.watch_peers()
        for name in names:
            if name not in step.rivals:
                self._contests.pop(name, None)
            elif step.rivals[name]:
                self._reclaim_slots(name, step.rivals[name])

    def _stalled_at(self, name: str) -> dict[str, float]:
        if (contest := self._contests.get(name)) is None:
            return {}
        since = self._clock.earliest() - _STALLED_FOR * contest.patience
        return {queue: at for queue, at in contest.stalled_at.items() if at > since}

    def _reclaim_slots(self, name: str, queues: set[str]) -> None:
        """Hold again the jobs that keep a slot from another queue, and do not use it."""
        store, now = self._store, self._clock.earliest()
        contest, edits = self._contests.setdefault(name, _Contest()), []
        if now >= contest.check_at:
            where = Filter(states=(State.READY,), limit_name=name, queues=(*queues,))
            ready = store.find(where, self._settings.batch_size).jobs
            alive = {node.id for node in store.nodes()}  # read last, so no owner is too new for it
            edits = [
                limits.hold_again(job)
                for job in ready
                if (job.owner not in alive if job.running else self._is_unused(job, contest))
            ]
            if edits and store.change(edits):
                stalled = {edit.job.queue for edit in edits}
                if self._stalled_at(name).keys() - stalled:  # each queue is slow to start its jobs
                    contest.patience = min(2 * contest.patience, _MAX_PATIENCE)
                contest.stalled_at |= dict.fromkeys(stalled, now)
            contest.unused = {(job.id, job.token) for job in ready if not job.running}
            contest.unused -= {(edit.job.id, edit.job.token) for edit in edits}
            contest.check_at = now + contest.patience
        with self._lock:
            self._limits[name] = min(
                self._limits.get(name, math.inf), 0 if edits else contest.check_at
            )

    def _is_unused(self, job: Job, contest: _Contest) -> bool:
        return job.queue not in (self._queues or ()) or (job.id, job.token) in contest.unused

    def _sweep(self, states: Iterable[State], *, whole: bool) -> None:
        with self._lock:
            for state in states:
                if whole:
                    self._swept_to.pop(state, None)
                if (state, whole) not in self._sweeps_wanted:
                    self._sweeps_wanted.append((state, whole))
                    self.wake()

    def _sweep_page(self) -> None:
        state, whole = self._sweeps_wanted[0]
        after, size = self._swept_to.setdefault(state, None), holds.names_per_step(self._store)
        if state in _PARENTS and not whole:
            size = _FEW_PARENTS
        order = _SWEEP_ORDER.get(state, "run_at")
        page = self._store.find(Filter(states=(state,)), size, order=order, after=after)
        if state in _PARENTS:
            self._want(parents=[job.id for job in page.jobs])
        elif state is State.HELD_LIMIT:
            self._want(
                (), holds.limits_to_visit(j for j in page.jobs if j.queue in (self._queues or ()))
            )
        elif keys := holds.keys_to_settle(page.jobs):
            self._want(holds.KeyStep(self._store).neglected([*keys]), ())
        with self._lock:
            if state in self._swept_to:  # or it has been asked to begin again
                self._swept_to[state] = page.next
                if not (whole and page.next):
                    self._sweeps_wanted.popleft()
