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
_STORE, _KEEP = "mistral-sched/store", "mistral-sched/keep-if-failed"
_MAX_REASON = 500
_NOT_STARTED = ("StartError", "ContainerCannotRun", "ContainerStatusUnknown")


class Marks(NamedTuple):
    """What tells the pods of one queue of one deployment from all others."""

    deployment: str
    """A copy of the store has the same."""
    queue: str
    store: str = ""
    """The `store_mark` that this engine read when it started. The pods of 0.2.0 have none."""

    @property
    def labels(self) -> Json:
        return {_DEPLOYMENT: self.deployment, _QUEUE: _valid(self.queue, 63)}

    @property
    def selector(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.labels.items())

    def pod_name(self, job_id: str, delivery: int) -> str:
        """A copy of the store has the same jobs, and must not take the names of their pods."""
        prefix = _hash(self.deployment + self.store) if self.store else self.deployment
        return f"job-{prefix[:8]}-{_valid(job_id, 36)}-{delivery}"

    def annotations(self, job_id: str, delivery: int, engine: str, now: float, keep: bool) -> Json:
        made = {_ENGINE: engine, _CREATED_AT: repr(now), _STORE: self.store}
        return {_JOB: job_id, _DELIVERY: str(delivery), **made} | ({_KEEP: "true"} if keep else {})


def deployment_mark(identity: str, prefix: str) -> str:
    return _hash(f"{identity} {prefix}")[:20]


def store_mark(database: str, server: str) -> str:
    return f"{_hash(database)[:12]}/{_hash(server)[:12]}"


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _valid(text: str, length: int) -> str:
    """The text itself if it suits a label and a host name, and else a hash of it."""
    if len(text) <= length and re.fullmatch(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?", text):
        return text
    return _hash(text)[:32]


class Pod(NamedTuple):
    name: str
    uid: str
    job_id: str
    delivery: int
    """The attempt that it was made for."""
    engine: str
    """The one that created it."""
    created_at: float
    store: str
    """Its engine's `Marks.store`."""
    keep_if_failed: bool
    phase: str
    deleting: bool
    started: bool
    """The job's container has run."""
    disrupted: bool
    """Kubernetes has rejected, evicted or preempted it."""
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

    @property
    def hindered(self) -> bool:
        """If it has not captured its job, then Kubernetes gave it no chance to."""
        return not self.started or self.disrupted or self.deleting


def read_pod(pod: Json, marks: Marks) -> Pod | None:
    """None if it is not ours, as when somebody has copied our labels."""
    metadata, status = pod["metadata"], pod.get("status", {})
    annotations = metadata.get("annotations", {})
    try:
        job_id, delivery = annotations[_JOB], int(annotations[_DELIVERY])
        engine, created_at = annotations[_ENGINE], float(annotations[_CREATED_AT])
    except (KeyError, ValueError):
        return None
    store = annotations.get(_STORE, "")
    if metadata["name"] != marks._replace(store=store).pod_name(job_id, delivery):
        return None
    states = {each["name"]: each.get("state", {}) for each in status.get("containerStatuses", ())}
    end = states.get(CONTAINER, {}).get("terminated", {})
    reason = next(_reasons(status, end), None)
    running = "running" in states.get(CONTAINER, {}) if states else status.get("phase") == "Running"
    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        job_id=job_id,
        delivery=delivery,
        engine=engine,
        created_at=created_at,
        store=store,
        keep_if_failed=_KEEP in annotations,
        phase=status.get("phase", "Pending"),
        deleting="deletionTimestamp" in metadata,
        started=end.get("reason") not in _NOT_STARTED if end else running,
        disrupted=any(_disruptions(status)),
        exit_code=end.get("exitCode"),
        reason=reason and reason[:_MAX_REASON],
        last_log_line=end.get("message", "").strip().rpartition("\n")[2][:_MAX_REASON],
    )


def _conditions(status: Json, kind: str, value: str) -> Iterator[str]:
    for each in status.get("conditions", ()):
        if (each["type"], each.get("status")) == (kind, value):
            yield _reason_and_message(each)


def _disruptions(status: Json) -> Iterator[str]:
    yield from _conditions(status, "DisruptionTarget", "True")
    if "reason" in status:
        yield _reason_and_message(status)


def _reasons(status: Json, end: Json) -> Iterator[str]:
    """Why the pod waits or has failed, the most specific reason first."""
    yield from _disruptions(status)
    if end.get("reason") in _NOT_STARTED:
        yield _reason_and_message(end)
    if end.get("exitCode"):
        yield f"{end.get('reason', 'Error')}, exit code {end['exitCode']}"
    for each in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        state = each.get("state", {})
        if "reason" in state.get("waiting", {}):
            yield _reason_and_message(state["waiting"])
        elif code := state.get("terminated", {}).get("exitCode"):
            yield f"the container {each['name']} ended with exit code {code}"
    yield from _conditions(status, "PodScheduled", "False")


def _reason_and_message(part: Json) -> str:
    return ": ".join(filter(None, (part.get("reason"), part.get("message"))))
