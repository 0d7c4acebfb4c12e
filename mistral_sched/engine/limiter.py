"""Adopts jobs from the lines of their limits, as the limits have room. See `stores.limits`."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence

from mistral_sched.attempts.run import Run
from mistral_sched.attempts.services import AttemptServices
from mistral_sched.controls import LIMITED, Controls, Quota, queue_of
from mistral_sched.engine.queues import ServedQueue
from mistral_sched.engine.timers import FIRST
from mistral_sched.errors import InvalidJob, SchedulerError
from mistral_sched.loop import Loop
from mistral_sched.records import Capture, Claimant, LineHead, Note, Roster, Timer
from mistral_sched.stores import limits

_NO_ROOM_RETRY = 0.05
_LINES_PER_SWEEP = 100
MAX_NOTES = 1000


class Limiter(Loop):
    """It looks at a limit when a job joins one of its lines or ends, and when time makes room.

    Those signs are kept in memory, so a crash may lose them. A sweep of all lines makes up for
    that: at once when an engine has come or gone, and otherwise a few lines at each poll.
    """

    def __init__(
        self, attempts: AttemptServices, queues: Mapping[str, ServedQueue], me: Callable[[], str]
    ) -> None:
        super().__init__()
        self._store = attempts.runtime.store
        self._settings = attempts.runtime.settings
        self._captures = attempts.captures
        self._limits = attempts.limits
        self._queues = queues
        self._me = me
        self._horizon = 2 * self._settings.heartbeat_interval

        self._wanted: set[str] = set()  # limits, each as the prefix of its lines
        self._timers: dict[str, float] = {}
        self._returned: deque[Capture] = deque()
        self._unsure: set[str] = set()  # lines from which we may have jobs whose reply was lost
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

    def note_recorded(self, runs: Sequence[Run]) -> None:
        if limited := [run for run in runs if run.controls.limit and not run.controls.recurrence]:
            self._returned.extend(run.capture for run in limited if run.due_again_at is not None)
            self.want(run.controls.line for run in limited)

    def see(self, roster: Roster, notes: Sequence[Note]) -> None:
        nodes = {n.id: n.queues * (n.role == "engine") for n in roster.nodes if not n.stopping}
        changed, self._nodes = nodes != self._nodes, nodes
        self._notes_wanted |= any(self._is_to_handle(note) for note in notes)
        if not (roster.admission and self._queues):
            return
        if changed:
            self._sweeps_left, self._swept_to = math.inf, ""
        elif roster.now >= self._sweep_at:
            self._sweeps_left = max(self._sweeps_left, 1)
        self.wake()

    def run_once(self) -> float | None:
        self._give_up_returned()
        self._reread_unsure()
        if self._notes_wanted:
            self._notes_wanted = False
            self._handle_notes()
        if self._sweeps_left:
            self._sweep()
        now = self._store.clock.earliest()
        self._wanted.update([prefix for prefix, at in self._timers.items() if at <= now])
        for prefix in list(self._wanted):
            self._wanted.discard(prefix)
            self._timers[prefix] = now  # so that it is tried again after an error
            if (next_at := self._serve(prefix)) < math.inf:
                self._timers[prefix] = next_at
            else:
                del self._timers[prefix]
            self.note_progress()
        if self._sweeps_left:
            return 0
        return min(self._timers.values()) - self._store.clock.earliest() if self._timers else None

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

    def _reread_unsure(self) -> None:
        for line in list(self._unsure):
            me, now = Claimant(self._me(), line), self._store.clock.earliest()
            ours = self._store.read_ahead(me, FIRST, now, self._settings.max_in_memory_jobs)
            self._queues[queue_of(line)].dispatcher.arm(ours, keep=True)
            self._unsure.discard(line)

    def _is_to_handle(self, note: Note) -> bool:
        if note.name.startswith(limits.USAGE):
            return note.due_at <= self._store.clock.earliest()
        queue = queue_of(note.name)
        # If nobody serves the queue it is dropped, since the first engine that does will sweep.
        ours = queue in self._queues or not any(queue in q for q in list(self._nodes.values()))
        return note.name.startswith(limits.WAKE_UP) and ours and bool(self._queues)

    def _handle_notes(self) -> None:
        admission, soon = (
            self._store.require_admission(),
            self._store.clock.earliest() + self._horizon,
        )
        notes = list(filter(self._is_to_handle, admission.notes("", soon, MAX_NOTES)))
        for note in notes:
            if note.name.startswith(limits.USAGE):
                self._limits.forget_if_idle(note)
            elif admission.swap(note, None) and queue_of(note.name) in self._queues:
                self._wanted.add(_prefix(note.name.removeprefix(limits.WAKE_UP)))
        if len(notes) > MAX_NOTES / 2:
            self.want_notes()

    def _sweep(self) -> None:
        after, now = self._swept_to, self._store.clock.earliest()
        heads = list(itertools.islice(limits.heads(self._store, after=after), _LINES_PER_SWEEP))
        self._wanted.update(_prefix(h.line) for h in heads if queue_of(h.line) in self._queues)
        self._sweep_at = now + self._settings.fixed_delay
        if self._swept_to == after:  # or it has been asked to begin again
            more = len(heads) == _LINES_PER_SWEEP
            self._swept_to = heads[-1].line if more else ""
            self._sweeps_left = self._sweeps_left - 1 if more else 0

    def _serve(self, prefix: str) -> float:
        """Look at one limit's lines. Return when to look again."""
        next_at, for_others = math.inf, []
        for head in sorted(limits.heads(self._store, prefix), key=lambda head: head.run_at):
            name, now = queue_of(head.line), self._store.clock.earliest()
            queue = None if self._captures.closed else self._queues.get(name)
            if head.run_at > now + self._horizon:
                limits.wake_at(self._store, head.line, head.run_at)
            elif queue is None:
                for_others.append(head.line)
            elif head.run_at > now:
                next_at = min(next_at, head.run_at)
            else:
                again_at, room_is_left = self._adopt(head, queue)
                next_at = min(next_at, again_at)
                if room_is_left and sum(name in served for served in self._nodes.values()) > 1:
                    for_others.append(head.line)
        if for_others:
            limits.wake_others(self._store, for_others)
        return next_at

    def _adopt(self, head: LineHead, queue: ServedQueue) -> tuple[float, bool]:
        """Return when to look again, and whether the limit may have more room than this engine."""
        now = self._store.clock.earliest()
        if queue_of(head.line) in self._captures.paused:
            return now + self._settings.heartbeat_interval, False
        wanted = min(queue.dispatcher.jobs_wanted(), self._settings.batch_size)
        if not wanted:
            return now + _NO_ROOM_RETRY, False
        if (limit := _limit_of(head)) is None:  # the attempt will say what is wrong with it
            self._take(head.line, queue, 1)
            return now, False
        promise = self._limits.promise(limit, wanted)
        taken = self._take(head.line, queue, promise.jobs) if promise.jobs else 0
        if taken < promise.jobs:
            self._limits.take_back(limit, promise.jobs - taken)
            return now + _NO_ROOM_RETRY * (not taken), False  # for the line's next due time
        if taken == wanted:
            return now + _NO_ROOM_RETRY, True
        return min(promise.look_again_at, now + self._settings.fixed_delay), False

    def _take(self, line: str, queue: ServedQueue, count: int) -> int:
        store, me, now = self._store, Claimant(self._me(), line), self._store.clock.earliest()
        timers: list[Timer] = []
        try:
            timers += store.adopt_urgent(me, count)
            if len(timers) < count:
                timers += store.adopt(me, FIRST.run_at, now, count - len(timers))
        except SchedulerError:
            self._unsure.add(line)
            raise
        finally:
            queue.dispatcher.arm(timers, keep=True)
        return len(timers)


def _prefix(line: str) -> str:
    return line[: line.rindex(LIMITED) + 1]


def _limit_of(head: LineHead) -> Quota | None:
    with contextlib.suppress(InvalidJob):
        return Controls.from_json(head.controls).limit
    return None
