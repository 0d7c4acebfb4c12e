"""Follows the pods that are this engine's to look after, and removes them."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Container
from dataclasses import dataclass

from mistral_sched.attempts.runtime import Runtime
from mistral_sched.executors.kubernetes import DECLINED, NO_JOB
from mistral_sched.executors.kubernetes.api import Api
from mistral_sched.executors.kubernetes.listing import Listing
from mistral_sched.executors.kubernetes.losses import describe_end, record_end, record_no_start
from mistral_sched.executors.kubernetes.pods import Pod

_CHECK_EVERY = 5.0
_EXIT_WITHIN = 10.0
"""Beyond `kill_grace`, how long a pod that no longer has its job may take to end by itself."""
_GONE_WITHIN = 60.0
"""A deleted pod on a lost node stays for ever. It is fenced, so its slot may be used again."""


@dataclass
class _PodState:
    check_at: float = -math.inf
    idle_since: float = math.inf
    settled: bool = False
    """How it ended is recorded in the store."""
    counts_until: float = math.inf
    """It takes up a slot until then: not at all if it is kept, and not for long once deleted."""


class Keeper:
    """All that it remembers can be learnt again from the pods and the store, as a peer does."""

    def __init__(self, runtime: Runtime, api: Api, listing: Listing, me: Callable[[], str]) -> None:
        self.engines: list[str] = []
        """The live ones that serve the queue, in order."""
        self.workers: set[str] = set()
        self._runtime = runtime
        self._settings = runtime.settings
        self._clock = runtime.store.clock
        self._api = api
        self._listing = listing
        self._me = me
        self._states: dict[str, _PodState] = {}

    def mine(self, awaited: Container[str]) -> list[Pod]:
        """The pods that take up this engine's slots. `awaited` has the jobs to launch."""
        now = self._clock.earliest()
        pods = (pod for pod in self._listing.pods.values() if self._is_mine(pod, awaited))
        return [pod for pod in pods if now < self._state_of(pod).counts_until]

    def _is_mine(self, pod: Pod, awaited: Container[str]) -> bool:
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
        """Stop keeping a failed pod, because its name is needed again."""
        if (state := self._state_of(pod)).counts_until == -math.inf:
            state.counts_until = math.inf

    def follow(self, awaited: Container[str]) -> None:
        """Compare the pods with their jobs, and write down what has gone wrong."""
        vanished = self._listing.vanished
        while vanished:
            pod = vanished[0]._replace(deleting=True)
            if self._is_mine(pod, awaited) and not self._state_of(pod).settled:
                record_end(self._runtime, self._me(), pod, describe_end(pod))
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

    def _settle_ended(self, pod: Pod, state: _PodState, now: float) -> None:
        record_end(self._runtime, self._me(), pod, describe_end(pod))
        failed = pod.exit_code not in (0, DECLINED, NO_JOB)
        keep = self._settings.keep_failed_pods and failed and not pod.deleting
        if keep and pod.stopped:
            state.counts_until = -math.inf
        # The phase lags behind the container. With a sidecar, it never follows.
        state.idle_since = min(state.idle_since, now)
        state.settled = pod.stopped or not keep or now > state.idle_since + _EXIT_WITHIN

    def _is_done_with(self, pod: Pod, state: _PodState, now: float) -> bool:
        job = self._runtime.store.get(pod.job_id)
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
            return record_no_start(self._runtime, self._me(), pod, job, fate)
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
                    self._api.delete(pod.name, pod.uid)
                state.counts_until = self._clock.earliest() + _GONE_WITHIN
