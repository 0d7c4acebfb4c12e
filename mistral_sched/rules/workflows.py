"""What steps, waits and signals do to a job, and what a child's end tells its parent.

A parent outlasts its children: it neither runs nor is removed while one exists. So a child can add
a row to its parent's steps without a lock, and no row is ever left without its job.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from mistral_sched.calls.encoding import Encoded
from mistral_sched.records import FAILED, Edit, Finished, Job, State, Step, StepKey, new_ids
from mistral_sched.rules import states

ID_PREFIX = 30
"""A child's id is so many characters that its siblings share, and then its place, in hex."""


class Awaited(msgspec.Struct, frozen=True, omit_defaults=True):
    """The column `awaits`."""

    kind: Literal["sleep", "signal", "children"]
    name: str
    """The step's."""
    id_prefix: str | None = None
    return_exceptions: bool = False
    blames: str | None = None
    """The child that the error of a failed parent names."""

    def text(self) -> str:
        return json.dumps(msgspec.to_builtins(self), separators=(",", ":"))


class Wait(NamedTuple):
    """Why an attempt has stopped, and what is to be written as it ends."""

    awaited: Awaited
    until: float | None
    step: Step | None
    """None if it was recorded before."""
    signals: int = 0
    """The job's `signals`, as of when it looked for the one that it lacks."""
    children: Sequence[Job] = ()


def awaited_by(job: Job) -> Awaited | None:
    return None if job.awaits is None or job.running else _awaited(job.awaits)


@functools.lru_cache(256)
def _awaited(text: str) -> Awaited | None:
    try:
        return msgspec.json.decode(text, type=Awaited)
    except msgspec.MsgspecError:
        return None


def gather_of(job: Job) -> Awaited | None:
    """None unless the job may have children."""
    awaited = awaited_by(job)
    return awaited if awaited and awaited.id_prefix else None


def after_key(job: Job) -> State:
    return State.HELD_CHILDREN if gather_of(job) else states.past_key(job)


# Steps and waits.


def progressed(job: Job) -> dict[str, Any]:
    """What a finished step writes. Earlier failures are forgiven, and the job no longer expires."""
    counts = {"failures": 0, "crashes": 0, "postponed": job.attempt - 1}
    return counts | {"has_steps": True, "expires_at": None}


def suspend(job: Job, wait: Wait) -> Edit:
    # A copy, because a renewal may yet mark the job as cancelled. The edit must then miss.
    job = job.changed({"cancelled": False})
    changes = states.waiting_again(job) | (progressed(job) if wait.step else {})
    changes["postponed"] = changes.get("postponed", job.postponed) + 1
    changes |= dict.fromkeys(("error", "failed_at", "tried_by"))
    changes["awaits"] = wait.awaited.text()
    until = wait.until
    if wait.awaited.kind == "signal":
        changes["signals"] = job.signals  # the edit misses if another comes before it
        until = until if job.signals == wait.signals else job.run_at
    if until is None:
        held = State.HELD_CHILDREN if wait.children else State.HELD_SIGNAL
        changes |= {"state": held, "owner": None}
    else:
        changes["run_at"] = until
    steps = [wait.step] if wait.step else []
    rewritten = [step.key for step in steps if step.kind in ("gather", "step")]
    return Edit(job, changes, None, wait.children, steps, rewritten)


def resume(job: Job, now: float) -> dict[str, Any]:
    """The new token makes every edit miss that was based on the wait."""
    due = {"state": states.past_key(job), "run_at": now, "owner": None}
    return due | {"awaits": None, "token": job.token + 1}


def signal(job: Job, sent: Step, earlier: Step | None, receive: Step | None) -> Edit | None:
    """A job takes one signal of each name, and none once its `receive` has ended.

    A failed job takes another in place of one that it has yet to receive, which may not have fit.
    """
    if job.tick or job.cancelled or (receive and outcome_of(receive)):
        return None
    if earlier and job.state not in FAILED:
        return None
    if receive and not earlier and (until := deadline_of(receive)) and until < sent.recorded_at:
        return None
    changes = {"signals": job.signals + 1}
    if awaited_by(job) == Awaited("signal", sent.name) and job.state not in FAILED:
        changes |= resume(job, sent.recorded_at)
    return Edit(job, changes, steps=[sent], dropped=[sent.key] if earlier else [])


def only_signals(edit: Edit) -> bool:
    """Whether the edit stores a signal that wakes no job."""
    return [*(edit.changes or ())] == ["signals"]


def outcome_of(receive: Step) -> Literal["received", "timed_out"] | None:
    return json.loads(receive.value or "{}").get("outcome")  # type: ignore[no-any-return]


def deadline_of(receive: Step) -> float | None:
    return json.loads(receive.value or "{}").get("until")  # type: ignore[no-any-return]


# Children.


def adopt(parent: Job, children: Sequence[Job], places: Sequence[int]) -> str:
    """Make new jobs the parent's. Return the prefix of their ids."""
    prefix = new_ids(1)[0][:ID_PREFIX]
    for child, place in zip(children, places, strict=True):
        child.id, child.parent = f"{prefix}{place:06x}", parent.id
    return prefix


def removed(
    job: Job, outcome: str, record: Finished | None, now: float, result: Encoded | None = None
) -> Edit:
    """For a job that is done, is cancelled or has expired."""
    edit, (text, problem) = Edit(job, None, record), result or (None, None)
    if outcome != "done":
        return _with_error(edit, outcome, None, now)
    if problem:
        return _with_error(edit, "failed", f"its result {problem}", now)
    if job.parent is not None:
        edit.steps = [Step(job.parent, "child_result", job.id, now, text, job.func_name)]
    return edit


def tell_parent(edit: Edit, now: float) -> Edit:
    """A child has an error among its parent's steps from when it fails until it is retried."""
    job, changes = edit.job, edit.changes or {}
    if job.parent is None or "state" not in changes:
        return edit
    if changes["state"] in FAILED:
        return _with_error(edit, "failed", changes["error"], now) if "error" in changes else edit
    if job.state in FAILED:
        edit.dropped = [*edit.dropped, _error_key(job)]
    return edit


def _with_error(edit: Edit, outcome: str, error: str | None, now: float) -> Edit:
    if edit.job.parent is not None:
        key, value = _error_key(edit.job), json.dumps({"outcome": outcome, "error": error})
        edit.steps, edit.dropped = [Step(*key, now, value, edit.job.func_name)], [key]
    return edit


def _error_key(child: Job) -> StepKey:
    return child.parent or "", "child_error", child.id


def wind_up(job: Job, *, purged: bool) -> Edit:
    """A parent is cancelled first, and removed once its children are gone.

    One that was purged keeps its `failed_at`, and so leaves no record.
    """
    changes = {"state": State.HELD_CHILDREN, "cancelled": True, "owner": None}
    return Edit(job, changes if purged else changes | {"failed_at": None})


def purge(job: Job) -> Edit | None:
    """A failed child's error stays with its parent."""
    if job.state not in FAILED:
        return None
    return wind_up(job, purged=True) if gather_of(job) else Edit(job, None)


def wait_again(job: Job, now: float, dropped: Sequence[StepKey] = ()) -> Edit:
    """For a parent that a child has made fail. A serial one has lost its turn."""
    state = State.HELD_KEY if job.serial else State.HELD_CHILDREN
    changes = {"state": state, "error": None, "failed_at": None}
    return tell_parent(Edit(job, changes, dropped=dropped), now)
