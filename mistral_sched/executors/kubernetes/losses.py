"""Records in the store that a pod has died, or never started. Two engines may both try."""

from __future__ import annotations

import logging

from mistral_sched.calls.encoding import storable
from mistral_sched.controls import line_of
from mistral_sched.engine.engine import Engine
from mistral_sched.executors.kubernetes import DECLINED, FAILED
from mistral_sched.executors.kubernetes.pods import Pod
from mistral_sched.job import StoredJob
from mistral_sched.records import Call, Capture, Failure

LOG = logging.getLogger(__name__)

_NO_CALL = Call("", None, None, None, None)


def describe_end(pod: Pod) -> str:
    if pod.ended and not pod.deleting:
        return f"ended: {pod.reason or 'exit code 0'}"
    return f"was deleted: {pod.reason}" if pod.reason else "was deleted"


def record_end(engine: Engine, me: str, pod: Pod, fate: str) -> bool:
    """Do nothing if the pod has seen its job to an outcome, or rightly left it alone.

    Return whether Kubernetes kept the pod from a job that still waits.
    """
    store, reason = engine.store, storable(f"its pod {pod.name} {fate}")
    job = store.get(pod.job_id)
    lost = unstarted = False
    if job and job.state == "running" and job.owner == pod.uid:
        store.redeliver(Capture(job.id, pod.uid, job.attempt, 0, 0, _NO_CALL), reason)
        lost = True
    elif job and _is_unexplained(job, pod, me):
        if pod.hindered and (job.attempt < pod.delivery or job.state == "running"):
            unstarted = record_no_start(engine, me, pod, job, fate)
        else:
            if job.attempt < pod.delivery and pod.last_log_line:  # logged by us, not by the job
                reason = storable(f"{reason}; {pod.last_log_line}")
            lost = _explain(engine, me, pod, reason)
    if lost or pod.exit_code not in (0, FAILED, DECLINED):
        store.registry.unregister(pod.uid)  # which frees its job, and fences it if it still runs
    if job and lost:
        _announce(engine, job, reason)
    return unstarted


def record_no_start(engine: Engine, me: str, pod: Pod, job: StoredJob, fate: str) -> bool:
    """Return False if the pod has claimed its job after all."""
    if pod.hindered:
        return _excuse(engine, me, pod, job, storable(f"its pod never ran it, and {fate}"))
    reason = storable(f"its pod {pod.name} {fate}")
    if recorded := _explain(engine, me, pod, reason):
        _announce(engine, job, reason)
    return recorded


def _is_unexplained(job: StoredJob, pod: Pod, me: str) -> bool:
    if job.state == "running":
        return job.owner == me  # an error has cut `_explain` short
    return (
        job.state == "waiting"
        and job.attempt in (pod.delivery - 1, pod.delivery)
        and pod.exit_code not in (FAILED, DECLINED)
        and pod.name not in (job.error or "")
    )


def _explain(engine: Engine, me: str, pod: Pod, reason: str) -> bool:
    """Only a capture may write to a job, so take one. It also keeps a late pod from claiming."""
    store = engine.store
    captures = store.claim(me, [pod.job_id], 0)
    for capture in captures:
        if capture.attempt == pod.delivery:  # the pod never claimed it
            store.redeliver(capture, reason)
        elif capture.attempt == pod.delivery + 1 and not capture.cancelled:  # its crash is counted
            store.fail(capture, Failure(reason, started=False, retry_at=capture.run_at))
        else:
            store.release([capture], started=False)
        store.give_up(me, [capture.id])
    return bool(captures)


def _excuse(engine: Engine, me: str, pod: Pod, job: StoredJob, reason: str) -> bool:
    """Keep the reason, and count nothing. The job's next pod will have the same name."""
    store = engine.store
    captures = store.claim(me, [job.id], 0)
    for capture in captures:
        if capture.attempt == pod.delivery and not capture.cancelled:
            store.fail(capture, Failure(reason, started=False, retry_at=capture.run_at))
        else:
            store.release([capture], started=False)
        if job.owner != me:
            store.give_up(me, [job.id])
            _wake_engines(engine, job)
    return bool(captures)


def _announce(engine: Engine, job: StoredJob, reason: str) -> None:
    LOG.warning("Job %s is to be delivered again: %s", job.id, reason)
    _wake_engines(engine, job)


def _wake_engines(engine: Engine, job: StoredJob) -> None:
    engine.left_unowned([line_of(job.limit, job.queue) if job.limit else job.queue])
