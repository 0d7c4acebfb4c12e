"""Adopts jobs from the lines of their limits, as the limits have room. See `stores.limits`."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from mistral_sched.controls import LIMITED, Controls, queue_of, readable
from mistral_sched.engine.attempt import Attempt
from mistral_sched.engine.queue import Queue
from mistral_sched.engine.timers import FIRST
from mistral_sched.errors import SchedulerError
from mistral_sched.loop import Loop
from mistral_sched.records import Capture, Claimant, LineHead, Note, Roster, Timer
from mistral_sched.stores import limits

if TYPE_CHECKING:
    from mistral_sched.engine.engine import Engine

_NO_ROOM_RETRY = 0.05
_LINES_PER_SWEEP = 100
_MAX_NOTES = 1000


class Limiter(Loop):
    """It looks at a limit when a job joins one of its lines or ends, and when time makes room.

    Those events are kept in memory, so a crash may lose them. A sweep of all lines makes up for
    that: at once when an engine has come or gone, and otherwise a few lines at each poll.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._store = engine.store
        self._settings = engine.settings
        self._captures = engine.captures
        self._limits = engine.limits
        self._queues = {} if engine.settings.role == "worker" else engine.queues
        self._engine = engine
        self._horizon = 2 * self._settings.heartbeat_interval

        self._wanted: set[str] = set()  # limits, each as the prefix of its lines
        self._timers: dict[str, float] = {}
        self._returned: deque[Capture] = deque()
        self._wanted_here: set[str] = set()  # as `_wanted`, but peers are not told
        self._lacking_room: dict[str, Queue] = {}  # by line
        self._notes_wanted = False
        self._nodes: dict[str, tuple[str, ...]] = {}
        self._sweep_at = -math.inf
        self._sweeps_left = 0.0
        self._swept_to = ""

    def want(self, lines: Iterable[str]) -> None:
        self._wanted.update([_prefix(line) for line in lines])
        self.wake()

    def want_notes(self) -> None:
        self._notes_wanted = True
        self.wake()

    def note_recorded(self, runs: Sequence[Attempt]) -> None:
        if limited := [run for run in runs if run.controls.limit and not run.controls.recurrence]:
            self._returned.extend(run.capture for run in limited if run.due_again_at is not None)
            self.want(run.controls.line for run in limited)

    def see(self, roster: Roster, notes: Sequence[Note]) -> None:
        live = (node for node in roster.nodes if not node.stopping)
        nodes = {node.id: node.queues if node.role == "engine" else () for node in live}
        changed, self._nodes = nodes != self._nodes, nodes
        self._notes_wanted |= any(self._should_handle(note) for note in notes)
        if not (roster.admission and self._queues):
            return
        if changed:
            self._sweeps_left, self._swept_to = math.inf, ""
        elif roster.now >= self._sweep_at:
            self._sweeps_left = max(self._sweeps_left, 1)
        self.wake()

    def run_once(self) -> float:
        self._give_up_returned()
        if self._notes_wanted:
            self._notes_wanted = False
            self._handle_notes()
        if self._sweeps_left:
            self._sweep()
        now = self._store.clock.earliest()
        self._wanted.update([prefix for prefix, at in self._timers.items() if at <= now])
        for line, queue in list(self._lacking_room.items()):
            if queue.jobs_wanted():
                del self._lacking_room[line]
                self._wanted_here.add(_prefix(line))
        for prefix in self._wanted | self._wanted_here:
            tell_others = prefix in self._wanted
            self._wanted.discard(prefix)
            self._wanted_here.discard(prefix)
            self._timers[prefix] = now  # so that it is tried again after an error
            self._timers[prefix] = self._serve(prefix, tell_others)
            if self._timers[prefix] == math.inf:
                del self._timers[prefix]
            self.note_progress()
        delay = min(self._timers.values(), default=math.inf) - self._store.clock.earliest()
        delay = min(delay, _NO_ROOM_RETRY) if self._lacking_room else delay
        return 0 if self._sweeps_left else delay

    def finish(self) -> None:
        with contextlib.suppress(SchedulerError):  # peers sweep when this engine leaves
            self._give_up_returned()

    def _give_up_returned(self) -> None:
        """A job that must run again goes back to its line."""
        while self._returned:
            capture = self._returned[0]
            self._store.give_up(capture.owner, [capture.id])
            self._wanted.add(_prefix(Controls.from_json(capture.controls or "").line))
            self._returned.popleft()

    def _should_handle(self, note: Note) -> bool:
        if self._captures.closed or not self._queues:
            return False
        if note.name.startswith(limits.USAGE):
            return note.due_at <= self._store.clock.earliest()
        # If nobody serves the queue it is dropped, since the first engine that does will sweep.
        queue = queue_of(note.name)
        ours = queue in self._queues or not self._engines_in(queue)
        return note.name.startswith(limits.WAKE_UP) and ours

    def _engines_in(self, queue: str) -> int:
        return sum(queue in served for served in self._nodes.values())

    def _handle_notes(self) -> None:
        admission, removed = self._store._require_admission(), 0
        limit = _MAX_NOTES + len(self._captures.paused)  # pauses are always due
        due = admission.notes("", self._store.clock.earliest() + self._horizon, limit)
        for note in filter(self._should_handle, due):
            line = note.name.removeprefix(limits.WAKE_UP)
            queue = self._queues.get(queue_of(line))
            if note.name.startswith(limits.USAGE):
                self._limits.forget_if_idle(note)
            elif queue and not queue.jobs_wanted():  # leave the note to a freer peer
                self._lacking_room[line] = queue
            elif admission.swap(note, None):
                removed += 1
                if queue:
                    self._wanted_here.add(_prefix(line))
        if removed and len(due) == limit:
            self.want_notes()

    def _sweep(self) -> None:
        after, now = self._swept_to, self._store.clock.earliest()
        heads = list(itertools.islice(limits.heads(self._store, after=after), _LINES_PER_SWEEP))
        self._wanted_here.update(_prefix(h.line) for h in heads if queue_of(h.line) in self._queues)
        self._sweep_at = now + self._settings.fixed_delay
        if self._swept_to == after:  # or it has been asked to begin again
            more = len(heads) == _LINES_PER_SWEEP
            self._swept_to = heads[-1].line if more else ""
            self._sweeps_left = self._sweeps_left - 1 if more else 0

    def _serve(self, prefix: str, tell_others: bool) -> float:
        """Look at one limit's lines. Return when to look again."""
        next_at, for_others = math.inf, []
        for head in sorted(limits.heads(self._store, prefix), key=lambda head: head.run_at):
            name, now = queue_of(head.line), self._store.clock.earliest()
            queue = None if self._captures.closed else self._queues.get(name)
            if head.run_at > now + self._horizon:
                limits.wake_at(self._store, head.line, head.run_at)
            elif queue is None:
                if tell_others:
                    for_others.append(head.line)
            elif head.run_at > now:
                next_at = min(next_at, head.run_at)
            else:
                wanted = min(queue.jobs_wanted(), self._settings.batch_size)
                taken, again_at = self._adopt(head, queue, wanted) if wanted else (0, math.inf)
                next_at = min(next_at, again_at)
                if taken == wanted:  # the limit may have more room than this engine
                    self._lacking_room[head.line] = queue
                    if (taken or tell_others) and self._engines_in(name) > 1:
                        for_others.append(head.line)
        if for_others:
            limits.wake_others(self._store, for_others)
        return next_at

    def _adopt(self, head: LineHead, queue: Queue, wanted: int) -> tuple[int, float]:
        """Return how many jobs were taken, and when to look again."""
        now = self._store.clock.earliest()
        limit = readable(head.controls).limit
        if limit is None:  # the attempt will say what is wrong with it
            return self._take(head.line, queue, 1), now + _NO_ROOM_RETRY
        promise = self._limits.promise(limit, wanted)
        taken = self._take(head.line, queue, promise.jobs) if promise.jobs else 0
        if taken < promise.jobs:
            self._limits.take_back(limit, promise.jobs - taken)
            return taken, now if taken else now + _NO_ROOM_RETRY  # for the line's next due time
        return taken, min(promise.look_again_at, now + self._settings.fixed_delay)

    def _take(self, line: str, queue: Queue, count: int) -> int:
        store, me, now = (
            self._store,
            Claimant(self._engine.node_id, line),
            self._store.clock.earliest(),
        )
        timers: list[Timer] = []
        try:
            timers += store.adopt_urgent(me, count)
            if len(timers) < count:
                timers += store.adopt(me, FIRST.run_at, now, count - len(timers))
        except SchedulerError:
            queue.poller.want_line_recovery()  # we may have been given jobs whose reply was lost
            raise
        finally:
            queue.arm(timers, keep=True)
        return len(timers)


def _prefix(line: str) -> str:
    return line[: line.rindex(LIMITED) + 1]
