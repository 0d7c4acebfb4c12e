"""A job's steps and children, as operators see them."""

from __future__ import annotations

from typing import Any

from mistral_sched.inspection.display import summary
from mistral_sched.records import FAILED, NOT_FAILED, Job, Step, StepKind
from mistral_sched.rules import workflows
from mistral_sched.stores.base import Store
from mistral_sched.stores.queries import Filter
from mistral_sched.typed import shown_result
from mistral_sched.views import utc, value_in

MAX_STEPS = 1000
"""Of each kind."""
MAX_CHILDREN = 20
_MAX_VALUE = 2000
_KINDS: tuple[StepKind, ...] = ("step", "sleep", "receive", "gather", "signal")


def steps_and_children(store: Store, job: Job, now: float) -> dict[str, Any]:
    """The finished steps and the signals, oldest first, and the children that are left."""
    pages = [store.steps(job.id, kind, limit=MAX_STEPS + 1) for kind in _KINDS if job.has_rows]
    steps = [step for page in pages for step in page[:MAX_STEPS] if _has_finished(step, job)]
    children: list[Job] = []
    if gather := workflows.gather_of(job):
        for states in (FAILED, NOT_FAILED):
            where = Filter(states, id_prefix=gather.id_prefix)
            children += store.find(where, MAX_CHILDREN + 1, order="id", whole=True).jobs
    return {
        "steps": [_shown(step) for step in sorted(steps, key=lambda step: step.recorded_at)],
        "more_steps": any(len(page) > MAX_STEPS for page in pages),
        "children": [summary(child, now) for child in children[:MAX_CHILDREN]],
        "more_children": len(children) > MAX_CHILDREN,
    }


def _has_finished(step: Step, job: Job) -> bool:
    if step.kind == "receive":
        return workflows.outcome_of(step) is not None
    awaited = workflows.awaited_by(job)
    return step.kind == "signal" or awaited is None or awaited.name != step.name


def _shown(step: Step) -> dict[str, Any]:
    size = len(step.value or "")
    value = shown_result(value_in(step.value)) if size <= _MAX_VALUE else f"({size:,} bytes)"
    if step.kind == "sleep":
        value = None
    elif step.kind == "gather" and isinstance(value, dict):
        value = {"children": value.get("children")}
    return {"name": step.name, "kind": step.kind, "at": utc(step.recorded_at), "value": value}
