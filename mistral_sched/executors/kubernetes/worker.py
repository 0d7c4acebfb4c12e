"""A worker that takes one job, and ends: what runs in a pod of the `kubernetes` executor."""

from __future__ import annotations

import dataclasses
import logging
import os
import threading
import time
from typing import TYPE_CHECKING

from mistral_sched.engine.attempt import Attempt
from mistral_sched.engine.engine import Engine
from mistral_sched.errors import StoreUnavailable
from mistral_sched.executors.kubernetes import DECLINED, FAILED, NO_JOB
from mistral_sched.records import State
from mistral_sched.rules.outcomes import UNSTARTED

if TYPE_CHECKING:
    from mistral_sched.scheduler import Scheduler

LOG = logging.getLogger(__name__)

_TERMINATED = 143
_EXIT_CODES = {
    "done": 0,
    "cancelled": 0,
    "expired": 0,
    "crashed": _TERMINATED,
    "failed": FAILED,
    "retry": FAILED,
    "gave_up": FAILED,
}
_TICK = 0.1


class _NoSuchJob(Exception):
    pass


class PodWorker:
    def __init__(self, scheduler: Scheduler, uid: str | None) -> None:
        # Engines see a pod die, so it needs no lock.
        self._settings = dataclasses.replace(
            scheduler.settings,
            role="worker",
            session_locks=False,
            backend_url=None,
            coordinator=None,
        )
        self._scheduler = scheduler
        self._uid = uid
        self._worker: Engine | None = None
        self._attempt: Attempt | None = None
        self._terminated = False
        self._ending = threading.Lock()

    def terminate(self) -> None:
        """For a signal handler. Kubernetes itself kills the pod when its grace is over."""
        self._terminated = True
        if attempt := self._attempt:
            attempt.disruption = "its pod was deleted or evicted"
            attempt.stop()

    def run(self, job_id: str, delivery: int) -> int:
        """Run the job in this thread, and return the exit code."""
        try:
            self._attempt = attempt = self._capture(job_id, delivery)
            if attempt is None or self._worker is None:
                return DECLINED
            [intake] = self._worker.intakes.values()
            if self._terminated or attempt.job.attempt != delivery:
                attempt.end(UNSTARTED)
                return _TERMINATED if self._terminated else DECLINED
            attempt.awaits_call = True  # `_enforce_stop` makes sure that the call ends
            threading.Thread(
                target=self._enforce_stop, args=[attempt], name="mistral_sched-pod", daemon=True
            ).start()
            intake.run_here(attempt)
            return _EXIT_CODES.get(attempt.outcome.ending, DECLINED)
        except _NoSuchJob:
            LOG.error(
                "There is no job %s: it is cancelled or expired, or this is another store", job_id
            )
            return NO_JOB
        finally:
            self._ending.acquire()
            self._leave()

    def _capture(self, job_id: str, delivery: int) -> Attempt | None:
        give_up_at = time.monotonic() + self._settings.store_timeout
        while True:
            try:
                return self._try_to_capture(job_id, delivery)
            except StoreUnavailable:
                if time.monotonic() >= give_up_at:
                    raise
                time.sleep(5 * _TICK)

    def _try_to_capture(self, job_id: str, delivery: int) -> Attempt | None:
        if self._worker is None:
            job = next(iter(self._scheduler.store.get([job_id])), None)
            if job is None:
                raise _NoSuchJob
            if job.state is not State.READY or job.running or job.attempt != delivery - 1:
                return None
            # If pods listened for hints, each one that came or went would wake all the others.
            worker = Engine(
                self._scheduler, settings=self._settings, listen=False, node_id=self._uid
            )
            worker.recorder.launched_by = job.owner
            worker.join()
            self._worker = worker
            self._worker.start()
        [intake] = self._worker.intakes.values()
        return next(iter(intake.claim([job_id])), None)

    def _enforce_stop(self, attempt: Attempt) -> None:
        """End the pod under a job that was told to stop, and has not within `kill_grace`."""
        while not (attempt.job.cancelled or attempt.timed_out or attempt.lost):
            time.sleep(_TICK)
        time.sleep(self._settings.kill_grace)
        self._ending.acquire()
        LOG.warning("Job %s has not stopped within kill_grace, and is killed", attempt.job.id)
        if not attempt.finished_at:
            attempt.end(attempt.stopped())
        self._leave()
        os._exit(_EXIT_CODES.get(attempt.outcome.ending, DECLINED))

    def _leave(self) -> None:
        if worker := self._worker:
            worker.recorder.hurry()
            worker.begin_stop()
            worker.wait_stopped(graceful=True, timeout=None)
