"""How our pods are named and marked, and what Kubernetes says of one."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from mistral_sched.executors.kubernetes.api import Json

CONTAINER = "job"
_DEPLOYMENT, _QUEUE = "mistral-sched/deployment", "mistral-sched/queue"
_JOB, _DELIVERY = "mistral-sched/job", "mistral-sched/delivery"
_ENGINE, _CREATED_AT = "mistral-sched/engine", "mistral-sched/created-at"
_MAX_REASON = 500


class Marks(NamedTuple):
    """What tells the pods of one queue of one deployment from all others."""

    deployment: str
    queue: str

    @property
    def labels(self) -> Json:
        return {_DEPLOYMENT: self.deployment, _QUEUE: _valid(self.queue, 63)}

    @property
    def selector(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.labels.items())

    def pod_name(self, job_id: str, delivery: int) -> str:
        return f"job-{self.deployment[:8]}-{_valid(job_id, 36)}-{delivery}"

    def annotations(self, job_id: str, delivery: int, engine: str, now: float) -> Json:
        return {_JOB: job_id, _DELIVERY: str(delivery), _ENGINE: engine, _CREATED_AT: repr(now)}


def _valid(text: str, length: int) -> str:
    """The text itself if it suits a label and a host name, and else a hash of it."""
    if len(text) <= length and re.fullmatch(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?", text):
        return text
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class Pod(NamedTuple):
    name: str
    uid: str
    job_id: str
    delivery: int
    """The attempt that it was made for."""
    engine: str
    """The one that created it."""
    created_at: float
    phase: str
    deleting: bool
    exit_code: int | None
    reason: str | None
    """Kubernetes' own, for a wait or a failure."""
    last_log_line: str
    """The end of the log of a job's container that has failed."""

    @property
    def stopped(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def ended(self) -> bool:
        """The job's container decides: a sidecar may outlive it."""
        return self.stopped or self.exit_code is not None


def read_pod(pod: Json, marks: Marks) -> Pod | None:
    """None if it is not ours, as when somebody has copied our labels."""
    metadata, status = pod["metadata"], pod.get("status", {})
    annotations = metadata.get("annotations", {})
    try:
        job_id, delivery = annotations[_JOB], int(annotations[_DELIVERY])
        engine, created_at = annotations[_ENGINE], float(annotations[_CREATED_AT])
    except (KeyError, ValueError):
        return None
    if metadata["name"] != marks.pod_name(job_id, delivery):
        return None
    states = {each["name"]: each.get("state", {}) for each in status.get("containerStatuses", ())}
    end = states.get(CONTAINER, {}).get("terminated", {})
    reason = next(_reasons(status, end), None)
    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        job_id=job_id,
        delivery=delivery,
        engine=engine,
        created_at=created_at,
        phase=status.get("phase", "Pending"),
        deleting="deletionTimestamp" in metadata,
        exit_code=end.get("exitCode"),
        reason=reason and reason[:_MAX_REASON],
        last_log_line=end.get("message", "").strip().rpartition("\n")[2][:_MAX_REASON],
    )


def _reasons(status: Json, end: Json) -> Iterator[str]:
    """Why the pod waits or has failed, the most specific reason first."""
    conditions = {each["type"]: each for each in status.get("conditions", ())}
    if conditions.get("DisruptionTarget", {}).get("status") == "True":
        yield _reason_and_message(conditions["DisruptionTarget"])
    if "reason" in status:
        yield _reason_and_message(status)
    if end.get("exitCode"):
        yield f"{end.get('reason', 'Error')}, exit code {end['exitCode']}"
    for each in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        state = each.get("state", {})
        if "reason" in state.get("waiting", {}):
            yield _reason_and_message(state["waiting"])
        elif code := state.get("terminated", {}).get("exitCode"):
            yield f"the container {each['name']} ended with exit code {code}"
    if conditions.get("PodScheduled", {}).get("status") == "False":
        yield _reason_and_message(conditions["PodScheduled"])


def _reason_and_message(part: Json) -> str:
    return ": ".join(filter(None, (part.get("reason"), part.get("message"))))
