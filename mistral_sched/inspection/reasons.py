"""Why a job is not done yet."""

from __future__ import annotations

from dataclasses import dataclass

from mistral_sched.config.options import IN_ENGINE
from mistral_sched.config.settings import Settings
from mistral_sched.engine import lingering
from mistral_sched.inspection.limits import read_use
from mistral_sched.inspection.members import Member, Pod, describe_stall, serving
from mistral_sched.inspection.words import duration
from mistral_sched.job import DEFAULT_QUEUE, Limit, StoredJob
from mistral_sched.stores.base import Store
from mistral_sched.stores.survey import Search

_KEY_MATES = 20


@dataclass(frozen=True)
class Reason:
    code: str
    """For programs. The codes are listed in docs/how-to/troubleshoot.md."""
    text: str


@dataclass(frozen=True)
class ClusterView:
    """The cluster at one moment."""

    store: Store
    settings: Settings
    now: float
    members: list[Member]
    paused: frozenset[str] = frozenset()
    """The queues that are paused."""
    lost: tuple[Member, ...] = ()
    """The nodes that were evicted in the last hour, the latest first."""

    def owner_of(self, job: StoredJob) -> Member | None:
        return next((member for member in self.members if member.id == job.owner), None)

    def explain(self, job: StoredJob) -> Reason:
        reason = self._explain(job)
        if job.cancelled and job.state != "failed":
            return Reason(reason.code, f"{reason.text} It is told to stop, and will not run again.")
        return reason

    def _explain(self, job: StoredJob) -> Reason:
        owner = self.owner_of(job)
        if job.state == "failed":
            return Reason("failed", "It has failed, and is kept to be inspected or retried.")
        if job.state == "running":
            return self._running(job, owner)
        held_up = self._lingering(job) or self._paused(job.queue) or self.unserved(job.queue)
        if (wait := job.run_at.timestamp() - self.now) > 0:
            subject = f"Attempt {job.attempt + 1}" if job.failures else "It"
            text = f"{subject} is due in {duration(wait)}."
            return Reason("not_due", f"{text} {held_up.text}" if held_up else text)
        if job.blocked and job.queue not in self.paused:
            return self._blocked(job)
        if held_up:
            return held_up
        due = self._due(job, owner)
        return self._limited(job.limit, due) if job.limit else due

    def unserved(self, queue: str) -> Reason | None:
        if not (self._legacy_serves(queue) or serving(self.members, queue)):
            return Reason("no_engine", f"No live engine serves the queue {queue}.")
        # Only our own workers are sure to register before their first job.
        if self.executors(queue) == ["amqp"] and not serving(self.members, queue, "worker"):
            return Reason("no_worker", f"No live worker serves the queue {queue}.")
        return None

    def executors(self, queue: str) -> list[str]:
        """What the queue's engines run its jobs with, or else what our own options say."""
        reported = {member.executors.get(queue) for member in serving(self.members, queue)}
        return sorted(filter(None, reported)) or [self.settings.executor_of(queue)]

    def pod_of(self, job: StoredJob) -> Pod | None:
        """As of its engine's last heartbeat. Once a pod has claimed a job, it is the owner."""
        if job.state == "failed":
            return None
        pods = [pod for member in self.members for pod in member.pods if pod.job == job.id]
        for owner in self.members if job.state == "running" else ():
            if owner.id == job.owner and "kubernetes" in self.executors(job.queue):
                return Pod(job.id, owner.name, "Running", None)
        return pods[-1] if pods else None

    def _paused(self, queue: str) -> Reason | None:
        if queue not in self.paused:
            return None
        remedy = f"`mistral-sched queues resume {queue}`"
        return Reason("paused", f"The queue {queue} is paused, until {remedy}.")

    def _lingering(self, job: StoredJob) -> Reason | None:
        note = lingering.note_of(self.store, job.id) if job.attempt else None
        if host := next((m for m in self.members if note and m.id == note.value), None):
            text = f"It waits for its last call, which has timed out on {host.label}, to return."
            return Reason("timed_out", text)
        return None

    def _limited(self, limit: Limit, otherwise: Reason) -> Reason:
        use = read_use(self.store, limit, self.now)
        if use.full:
            return Reason("limit", f"It waits for the limit {use.name}: {use.describe()}.")
        room = f"The limit {use.name} has room ({use.describe()}), and its older jobs go first."
        return Reason(otherwise.code, f"{otherwise.text} {room}")

    def _legacy_serves(self, queue: str) -> bool:
        """Legacy engines do not register, so one can only be assumed."""
        return self.settings.scheduler_type == "legacy" and queue == DEFAULT_QUEUE

    def _running(self, job: StoredJob, owner: Member | None) -> Reason:
        if job.owner is not None and (owner is None or owner.state == "silent"):
            unserved = self.unserved(job.queue)
            outlook = unserved.text if unserved else "It will start again elsewhere."
            return Reason("owner_dead", _fate(owner) + ("" if job.cancelled else f" {outlook}"))
        stale = self.now - job.captured_at.timestamp() if job.captured_at else 0
        if stale > self.settings.captured_job_timeout:
            outlook = "A peer may steal it." if owner else "See `mistral-sched legacy release`."
            return Reason(
                "expired", f"Its capture was last renewed {duration(stale)} ago. {outlook}"
            )
        return Reason("running", f"It is running on {owner.label if owner else 'a legacy engine'}.")

    def _blocked(self, job: StoredJob) -> Reason:
        for state in ("running", "waiting"):
            for mate in self.store.find(Search(state, job.key), _KEY_MATES, 1000).jobs:
                if job.serial and mate.serial and not mate.blocked:
                    text = f"Its key is busy: job {mate.id} is {mate.state}, and goes first."
                    return Reason("key_busy", text)
        return self.unserved(job.queue) or Reason(
            "key_busy", "It waits for its turn among the jobs with its key."
        )

    def _due(self, job: StoredJob, owner: Member | None) -> Reason:
        if self._legacy_serves(job.queue):
            return Reason("unowned", "It is due, and waits for a legacy engine's poll.")
        if pod := self.pod_of(job):
            return Reason("pod", f"It is due, and its pod {pod.describe()}.")
        if job.owner is not None and (owner is None or owner.state == "silent"):
            return Reason("owner_dead", f"{_fate(owner)} Another engine will adopt it.")
        if owner is None or owner.state == "stopping":
            return Reason("unowned", "It is due, and waits for an engine with room to adopt it.")
        if not set(self.executors(job.queue)) <= set(IN_ENGINE):
            return Reason("workers_busy", "It is due, and waits for the broker or a free worker.")
        if job.queue in owner.stalled:
            return Reason("workers_busy", f"It is due. {describe_stall(owner)}")
        return Reason("workers_busy", f"It is due, and waits on {owner.label} for a free worker.")


def _fate(owner: Member | None) -> str:
    if owner is None:
        return "Its owner is gone."
    return f"Its owner, {owner.label}, has been silent for {duration(owner.heartbeat_age)}."
