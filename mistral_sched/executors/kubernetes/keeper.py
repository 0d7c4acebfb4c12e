"""Follows the pods that are this engine's to look after, and removes them."""

from __future__ import annotations

import logging
import math
import zlib
from collections.abc import Container
from dataclasses import dataclass

from mistral_sched.calls.encoding import storable
from mistral_sched.calls.exceptions import class_name
from mistral_sched.engine.engine import Engine
from mistral_sched.errors import JobCrashed
from mistral_sched.executors.kubernetes import DECLINED, FAILED, NO_JOB
from mistral_sched.executors.kubernetes.api import Api, ApiError, Retries
from mistral_sched.executors.kubernetes.listing import Listing
from mistral_sched.executors.kubernetes.pods import Marks, Pod
from mistral_sched.records import NOT_FAILED, Edit, Failure, Job, Roster, State
from mistral_sched.rules import outcomes
from mistral_sched.stores.editing import change_jobs

LOG = logging.getLogger(__name__)

_CHECK_EVERY = 5.0
_EXIT_WITHIN = 10.0
"""Beyond `kill_grace`, how long a pod that no longer has its job may take to end by itself."""
_GONE_WITHIN = 60.0
"""A deleted pod on a lost node stays for ever. It is fenced, so another may take its place."""
_GRACE = 30
"""For a pod that is deleted before it has ended. The template's grace is for jobs at work."""
_ABANDONED_AFTER = 15.0
"""A live engine deletes a pod of its own well within this."""


@dataclass
class _PodState:
    alive_here: bool = False
    """The pod has sent a heartbeat to this store."""
    check_at: float = -math.inf
    idle_since: float = math.inf
    abandoned_at: float = math.inf
    settled: bool = False
    """How it ended is recorded in the store."""
    written_off: bool = False
    """The pod is recorded as never having started."""
    counts_until: float = math.inf
    """Until when the pod counts against the queue's size: never if kept, briefly once deleted."""


class Keeper:
    """All that it remembers can be learnt again from the pods and the store, as a peer does.

    A copy of the store has every row of the original, so no row can say whose a pod is. A pod is
    this store's if it bears the store's mark, which a copy does not share, or if it or its engine
    has been seen to send a heartbeat here, as after a failover.
    """

    def __init__(
        self, engine: Engine, api: Api, listing: Listing, marks: Marks, awaited: Container[str]
    ) -> None:
        """`awaited` has the ids of the jobs for which this engine wants pods."""
        self.engines: list[str] = []
        """The live ones that serve the queue, in order."""
        self.start_retries = Retries(1.0, 30.0)
        """A pod that never runs holds back the whole queue, whose pods come from one template."""
        self._engine = engine
        self._store = engine.store
        self._settings = engine.settings
        self._clock = engine.store.clock
        self._api = api
        self._listing = listing
        self._marks = marks
        self._awaited = awaited
        self._started: set[str] = set()
        self._workers: set[str] = set()
        self._states: dict[str, _PodState] = {}
        self._first_beats: dict[str, float] | None = None
        self._alive_engines: set[str] = set()
        self._alive_workers: set[str] = set()

    def on_heartbeat(self, roster: Roster) -> None:
        """Called on the heartbeat's thread."""
        if self._first_beats is None:
            self._first_beats = {node.id: node.heartbeat_at for node in roster.nodes}
        alive = [n for n in roster.nodes if n.heartbeat_at != self._first_beats.get(n.id)]
        self._alive_engines.update(node.id for node in alive if node.role == "engine")
        self._alive_workers = {node.id for node in alive}
        serving = (n for n in roster.nodes if n.role == "engine" and self._marks.queue in n.queues)
        self._workers = {node.id for node in roster.nodes if not node.stopping}
        self.engines = sorted(node.id for node in serving if not node.stopping)

    def is_of_this_store(self, pod: Pod) -> bool:
        state = self._state_of(pod)
        state.alive_here |= pod.uid in self._alive_workers
        seen_here = state.alive_here or pod.engine in self._alive_engines
        return seen_here or pod.store == self._marks.store

    def mine(self) -> list[Pod]:
        """The pods that count against the size of this engine's queue."""
        now = self._clock.earliest()
        pods = (pod for pod in self._listing.pods.values() if self._is_mine(pod))
        return [pod for pod in pods if now < self._state_of(pod).counts_until]

    def _is_mine(self, pod: Pod) -> bool:
        if not self.is_of_this_store(pod):
            return False
        engines, engine = self.engines, pod.engine
        if engines and engine not in engines:  # its engine is gone; all pick the same other one
            engine = engines[zlib.crc32(pod.name.encode()) % len(engines)]
        return self._engine.node_id in (engine, pod.engine) or pod.job_id in self._awaited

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

    def follow(self) -> None:
        """Compare the pods with their jobs, and write down what has gone wrong."""
        self._note_starts()
        vanished = self._listing.vanished
        while vanished:
            pod = vanished[0]._replace(deleting=True)
            state = self._state_of(pod)
            # A pod that was written off may have captured its job after all.
            unrecorded = not state.settled or (state.written_off and self._has_job(pod))
            if unrecorded and self._is_mine(pod):
                self._record_end(pod)
            self._states.pop(vanished.popleft().uid, None)
        for pod in self.mine():
            state, now = self._state_of(pod), self._clock.earliest()
            if state.settled:
                continue
            if pod.ended:
                self._settle_ended(pod, state, now)
            elif now >= state.check_at or (pod.deleting and pod.phase == "Pending"):
                state.check_at = now + _CHECK_EVERY
                state.settled = self._is_done_with(pod, state, now)

    def _note_starts(self) -> None:
        """A pod that starts shows that the template and the cluster can serve."""
        started = {pod.uid for pod in self._listing.pods.values() if not pod.hindered}
        if started - self._started:
            self.start_retries.succeed()
        self._started = started

    def _job_of(self, pod: Pod, *, whole: bool = False) -> Job | None:
        return next(iter(self._store.get([pod.job_id], whole=whole)), None)

    def _has_job(self, pod: Pod) -> bool:
        job = self._job_of(pod)
        return job is not None and job.owner == pod.uid

    def _record_end(self, pod: Pod) -> bool:
        """Return whether Kubernetes kept the pod from a job that still waits."""
        job, fate, now = self._job_of(pod, whole=True), _fate_of(pod), self._clock.latest()
        jobs = [job] if job else []
        edits = change_jobs(
            self._store, jobs, lambda job: _after_end(job, pod, fate, now), whole=True
        )
        if edits or pod.exit_code not in (0, FAILED, DECLINED):
            self._store.remove_node(pod.uid)
        return bool(edits) and self._follow_up(edits[0], pod, fate)

    def _follow_up(self, edit: Edit, pod: Pod, fate: str) -> bool:
        """Act on a loss that was stored. Return whether it has cost the job nothing."""
        before, after = edit.job, edit.job.changed(edit.changes or {})
        if excused := pod.hindered and before.attempt < pod.delivery:
            LOG.warning("Job %s waits for another pod, at no cost: %s %s", after.id, pod.name, fate)
            error = ApiError(f"the last pod never ran its job, and {fate}")
            waited = self._clock.earliest() - pod.created_at
            self.start_retries.fail(error, self._clock.local.monotonic(), at_least=waited)
        else:
            LOG.warning("Job %s is to be delivered again: %s", after.id, after.error)
            self._engine.releaser.note_changed([before])
            self._engine.notify_jobs_available([after])
        return excused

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
        job = self._job_of(pod)
        # A job that has called `complete` is gone, and may go on working.
        working = job.owner == pod.uid if job else pod.uid in self._workers
        if working:
            state.idle_since = math.inf
            return False
        if job and _waits_for(pod, job, now + 1):
            timeout = self._settings.start_timeout
            state.check_at = min(state.check_at, pod.created_at + timeout)
            if pod.deleting:  # while Python starts, it would not heed SIGTERM
                fate = _fate_of(pod)
            elif now >= pod.created_at + timeout:
                fate = f"did not start within start_timeout ({timeout:g} s): {self._why(pod)}"
            else:
                return False
            job.errors = (self._job_of(pod, whole=True) or job).errors
            edit = _after_no_start(job, pod, fate, now)
            if recorded := bool(self._store.change([edit])):  # if not, the pod may have captured it
                state.written_off = self._follow_up(edit, pod, fate)
            return recorded
        state.idle_since = min(state.idle_since, now)
        unwanted = pod.phase == "Pending" and (job is None or job.attempt < pod.delivery)
        return unwanted or now >= state.idle_since + self._settings.kill_grace + _EXIT_WITHIN

    def _why(self, pod: Pod) -> str:
        if pod.reason in (None, "ContainerCreating", "PodInitializing"):
            return self._api.last_warning(pod.uid) or pod.reason or f"it is {pod.phase}"
        return pod.reason or ""

    def delete_settled(self) -> None:
        for pod in self.mine():
            state = self._state_of(pod)
            if state.settled and state.counts_until == math.inf:
                if not pod.deleting:
                    self._api.delete(pod.name, pod.uid, None if pod.ended else _GRACE)
                state.counts_until = self._clock.earliest() + _GONE_WITHIN

    def _doubtful(self) -> list[Pod]:
        """The pods that may be this store's, from before a failover or from 0.2.0, or a twin's."""
        database = self._marks.store.partition("/")[0]
        pods = (p for p in self._listing.pods.values() if not self.is_of_this_store(p))
        return [p for p in pods if p.store.partition("/")[0] in (database, "") and not p.deleting]

    def delete_abandoned(self) -> None:
        """Delete a doubtful pod only when it runs no job, and its own engine is overdue to."""
        now = self._clock.earliest()
        for pod in self._doubtful():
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


def _fate_of(pod: Pod) -> str:
    if pod.ended and not pod.deleting:
        return f"ended: {pod.reason or 'exit code 0'}"
    return f"was deleted: {pod.reason}" if pod.reason else "was deleted"


def _waits_for(pod: Pod, job: Job, due_by: float) -> bool:
    is_due = job.state is State.READY and job.run_at <= due_by
    return is_due and not job.running and job.attempt == pod.delivery - 1


def _after_end(job: Job, pod: Pod, fate: str, now: float) -> Edit | None:
    """None if the pod has seen its job to an outcome, or rightly left it alone.

    Two engines may both apply this, and the loss is counted once.
    """
    reason = f"its pod {pod.name} {fate}"
    if job.running:
        return _lose_delivery(job, pod, reason, now) if job.owner == pod.uid else None
    if pod.exit_code in (FAILED, DECLINED) or pod.name in (job.error or ""):
        return None
    if _waits_for(pod, job, now):
        if pod.last_log_line and not pod.hindered:  # it was logged by us, and not by the job
            fate = f"{fate}; {pod.last_log_line}"
        return _after_no_start(job, pod, fate, now)
    if job.attempt == pod.delivery and job.state in NOT_FAILED:  # the crash is counted already
        return outcomes.show_error(job, storable(reason))
    return None


def _after_no_start(job: Job, pod: Pod, fate: str, now: float) -> Edit:
    if not pod.hindered:
        return _lose_delivery(job, pod, f"its pod {pod.name} {fate}", now)
    # Nothing is counted, so the job's next pod will have the same name.
    return outcomes.show_error(job, storable(f"its pod never ran it, and {fate}"))


def _lose_delivery(job: Job, pod: Pod, reason: str, now: float) -> Edit:
    """Raising the token and the attempt keeps out a pod that is only late."""
    crash = outcomes.changes_for(job, outcomes.Outcome("crashed", Failure(storable(reason))), 0)
    attempt = max(job.attempt, pod.delivery)
    crash |= {"token": job.token + 1, "attempt": attempt, "owner": None}
    kind = class_name(JobCrashed)
    crash["errors"] = outcomes.errors_with(job.changed(crash), crash["error"], kind, now, pod.name)
    return Edit(job, crash)
