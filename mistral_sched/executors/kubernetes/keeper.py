"""Follows the pods that are this engine's to look after, and removes them."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Container
from dataclasses import dataclass

from mistral_sched.engine.engine import Engine
from mistral_sched.executors.kubernetes import DECLINED, NO_JOB
from mistral_sched.executors.kubernetes.api import Api
from mistral_sched.executors.kubernetes.listing import Listing
from mistral_sched.executors.kubernetes.losses import describe_end, record_end, record_no_start
from mistral_sched.executors.kubernetes.pods import Marks, Pod
from mistral_sched.records import Roster

_CHECK_EVERY = 5.0
_EXIT_WITHIN = 10.0
"""Beyond `kill_grace`, how long a pod that no longer has its job may take to end by itself."""
_GONE_WITHIN = 60.0
"""A deleted pod on a lost node stays for ever. It is fenced, so its slot may be used again."""
_GRACE = 30
"""For a pod that is deleted before it has ended. The template's grace is for jobs at work."""
_ABANDONED_AFTER = 15.0
"""A live engine deletes a pod of its own well within this."""


@dataclass
class _PodState:
    alive_here: bool = False
    """It has sent a heartbeat to this store."""
    check_at: float = -math.inf
    idle_since: float = math.inf
    abandoned_at: float = math.inf
    settled: bool = False
    """How it ended is recorded in the store."""
    written_off: bool = False
    """It is recorded as never having started."""
    counts_until: float = math.inf
    """It takes up a slot until then: not at all if it is kept, and not for long once deleted."""


class Keeper:
    """All that it remembers can be learnt again from the pods and the store, as a peer does.

    A copy of the store has every row of the original, so no row can say whose a pod is. A pod is
    this store's if it bears the store's mark, which a copy does not share, or if it or its engine
    has been seen to send a heartbeat here, as after a failover.
    """

    def __init__(
        self,
        engine: Engine,
        api: Api,
        listing: Listing,
        marks: Marks,
        me: Callable[[], str],
        on_no_start: Callable[[Pod, str], None],
    ) -> None:
        self.engines: list[str] = []
        """The live ones that serve the queue, in order."""
        self.workers: set[str] = set()
        self._engine = engine
        self._settings = engine.settings
        self._clock = engine.store.clock
        self._api = api
        self._listing = listing
        self._marks = marks
        self._me = me
        self._on_no_start = on_no_start
        self._states: dict[str, _PodState] = {}
        self._first_beats: dict[str, float] | None = None
        self._alive_engines: set[str] = set()
        self._alive_workers: set[str] = set()

    def see(self, roster: Roster) -> None:
        """Called on the heartbeat's thread."""
        if self._first_beats is None:
            self._first_beats = {node.id: node.heartbeat_at for node in roster.nodes}
        alive = [n for n in roster.nodes if n.heartbeat_at != self._first_beats.get(n.id)]
        self._alive_engines.update(node.id for node in alive if node.role == "engine")
        self._alive_workers = {node.id for node in alive}
        serving = (n for n in roster.nodes if n.role == "engine" and self._marks.queue in n.queues)
        self.workers = {node.id for node in roster.nodes if not node.stopping}
        self.engines = sorted(node.id for node in serving if not node.stopping)

    def is_of_this_store(self, pod: Pod) -> bool:
        state = self._state_of(pod)
        state.alive_here |= pod.uid in self._alive_workers
        seen_here = state.alive_here or pod.engine in self._alive_engines
        return seen_here or pod.store == self._marks.store

    def mine(self, awaited: Container[str]) -> list[Pod]:
        """The pods that take up this engine's slots. `awaited` has the jobs to launch."""
        now = self._clock.earliest()
        pods = (pod for pod in self._listing.pods.values() if self._is_mine(pod, awaited))
        return [pod for pod in pods if now < self._state_of(pod).counts_until]

    def _is_mine(self, pod: Pod, awaited: Container[str]) -> bool:
        if not self.is_of_this_store(pod):
            return False
        engines, engine = self.engines, pod.engine
        if engines and engine not in engines:  # its engine is gone; all pick the same other one
            engine = engines[zlib.crc32(pod.name.encode()) % len(engines)]
        return self._me() in (engine, pod.engine) or pod.job_id in awaited

    def _state_of(self, pod: Pod) -> _PodState:
        return self._states.setdefault(pod.uid, _PodState())

    def is_settled(self, pod: Pod) -> bool:
        return self._state_of(pod).settled

    def check_soon(self, job_ids: Container[str]) -> None:
        for pod in self._listing.pods.values():
            if pod.job_id in job_ids:
                self._state_of(pod).check_at = -math.inf

    def discard(self, pod: Pod) -> None:
        """Remove a pod that was kept, or is stuck on a lost node, because its name is needed."""
        state, now = self._state_of(pod), self._clock.earliest()
        if state.counts_until == -math.inf:
            state.counts_until = math.inf
        elif state.counts_until <= now:
            self._api.delete(pod.name, pod.uid, 0)
            state.counts_until = now + _GONE_WITHIN

    def follow(self, awaited: Container[str]) -> None:
        """Compare the pods with their jobs, and write down what has gone wrong."""
        vanished = self._listing.vanished
        while vanished:
            pod = vanished[0]._replace(deleting=True)
            state = self._state_of(pod)
            # A pod that was written off may have claimed its job after all.
            unrecorded = not state.settled or (state.written_off and self._has_job(pod))
            if unrecorded and self._is_mine(pod, awaited):
                self._record_end(pod)
            self._states.pop(vanished.popleft().uid, None)
        for pod in self.mine(awaited):
            state, now = self._state_of(pod), self._clock.earliest()
            if state.settled:
                continue
            if pod.ended:
                self._settle_ended(pod, state, now)
            elif now >= state.check_at or (pod.deleting and pod.phase == "Pending"):
                state.check_at = now + _CHECK_EVERY
                state.settled = self._is_done_with(pod, state, now)

    def _has_job(self, pod: Pod) -> bool:
        job = self._engine.store.get(pod.job_id)
        return job is not None and job.owner == pod.uid

    def _record_end(self, pod: Pod) -> bool:
        if unstarted := record_end(self._engine, self._me(), pod, describe_end(pod)):
            self._on_no_start(pod, describe_end(pod))
        return unstarted

    def _is_to_be_kept(self, pod: Pod) -> bool:
        failed = pod.exit_code not in (0, DECLINED, NO_JOB) and not pod.deleting
        return failed and (pod.keep_if_failed or self._settings.keep_failed_pods)

    def _settle_ended(self, pod: Pod, state: _PodState, now: float) -> None:
        if not state.written_off:
            state.written_off = self._record_end(pod)
        keep = self._is_to_be_kept(pod) and not state.written_off
        if keep and pod.stopped:
            state.counts_until = -math.inf
        # The phase lags behind the container. With a sidecar, it never follows.
        state.idle_since = min(state.idle_since, now)
        state.settled = pod.stopped or not keep or now > state.idle_since + _EXIT_WITHIN

    def _is_done_with(self, pod: Pod, state: _PodState, now: float) -> bool:
        job = self._engine.store.get(pod.job_id)
        # A job that has called `complete` is gone, and may go on working.
        working = job.owner == pod.uid if job else pod.uid in self.workers
        if working:
            state.idle_since = math.inf
            return False
        unclaimed = job is not None and job.attempt < pod.delivery
        if job and unclaimed and job.state == "waiting" and job.run_at.timestamp() <= now + 1:
            timeout = self._settings.start_timeout
            state.check_at = min(state.check_at, pod.created_at + timeout)
            if pod.deleting:  # while Python starts, it would not heed SIGTERM
                fate = describe_end(pod)
            elif now >= pod.created_at + timeout:
                fate = f"did not start within start_timeout ({timeout:g} s): {self._why(pod)}"
            else:
                return False
            recorded = record_no_start(self._engine, self._me(), pod, job, fate)
            if recorded and pod.hindered:
                state.written_off = True
                self._on_no_start(pod, fate)
            return recorded
        state.idle_since = min(state.idle_since, now)
        unwanted = pod.phase == "Pending" and (job is None or unclaimed)
        return unwanted or now >= state.idle_since + self._settings.kill_grace + _EXIT_WITHIN

    def _why(self, pod: Pod) -> str:
        if pod.reason in (None, "ContainerCreating", "PodInitializing"):
            return self._api.last_warning(pod.uid) or pod.reason or f"it is {pod.phase}"
        return pod.reason or ""

    def delete_settled(self, awaited: Container[str]) -> None:
        for pod in self.mine(awaited):
            state = self._state_of(pod)
            if state.settled and state.counts_until == math.inf:
                if not pod.deleting:
                    self._api.delete(pod.name, pod.uid, None if pod.ended else _GRACE)
                state.counts_until = self._clock.earliest() + _GONE_WITHIN

    def doubtful(self) -> list[Pod]:
        """The pods that may be this store's, from before a failover or from 0.2.0, or a twin's."""
        database = self._marks.store.partition("/")[0]
        pods = (p for p in self._listing.pods.values() if not self.is_of_this_store(p))
        return [p for p in pods if p.store.partition("/")[0] in (database, "") and not p.deleting]

    def delete_abandoned(self) -> None:
        """Delete a doubtful pod only when it runs no job, and its own engine is overdue to."""
        now = self._clock.earliest()
        for pod in self.doubtful():
            state = self._state_of(pod)
            late = pod.phase == "Pending" and now >= pod.created_at + self._settings.start_timeout
            if not (late or (pod.ended and not self._is_to_be_kept(pod))):
                state.abandoned_at = math.inf
            elif now >= state.abandoned_at:
                self._api.delete(pod.name, pod.uid, None if pod.ended else _GRACE)
                state.abandoned_at = math.inf
            elif state.abandoned_at == math.inf:
                if pod.ended and self._has_job(pod):
                    self._record_end(pod)
                state.abandoned_at = now + _ABANDONED_AFTER
