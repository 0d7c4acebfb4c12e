"""The rules for workflows. Like the checker, this imports nothing from the scheduler. Events:

submit     children, fails             Its children's names, and whether it is to fail for good.
ran        job, attempt, step          A step's function has begun. It returns `attempt`.
passed     job, attempt, step, value   A step, a `receive` or a `gather` has returned, in any run.
step_row   job, attempt                A row that was committed with `complete_step(session)`.
signalled  job, value, count           `signal` has returned, and any transaction has committed.
step_left  step                        Still in the store after the run.

A workflow is acknowledged only if it must finish: one that may be cancelled is not.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from chaos.checker import Exposure, result_of
from chaos.history import Event, History

COMMIT, RECEIVE, GATHER, GO_ON = "commit", "receive", "gather", "go on"
"""The steps that the rules know by name. `GO_ON` follows `GATHER`."""
FAILED = "failed as planned"
TIMED_OUT = "timed out"


def recorded_steps_never_run_again(history: History) -> Iterator[str]:
    """An attempt that a fault has parted from its job may run one step before it finds out."""
    runs, faults_on = _by_step(history, "ran"), Exposure(history)
    for (job, step), (first, *replays) in _by_step(history, "passed").items():
        if any(replay["value"] != first["value"] for replay in replays):
            yield f"{step!r} of {job} returned {first['value']}, and later something else"
        for run in runs[job, step]:
            if run["attempt"] > first["value"] or (
                run["time"] > first["time"] and not faults_on(run)
            ):
                yield f"{step!r} of {job} was recorded, and attempt {run['attempt']} ran it again"


def step_effects_exactly_once(history: History) -> Iterator[str]:
    rows, passed = history.by_job("step_row"), _by_step(history, "passed")
    for job in rows.keys() | {job for job, step in passed if step == COMMIT}:
        wrote = [row["attempt"] for row in rows.get(job, ())]
        recorded = [event["value"] for event in passed[job, COMMIT][:1]]
        # A job may be cancelled between its commit and the step's return.
        if len(wrote) > 1 or (recorded and wrote != recorded):
            yield f"{job} has rows of the attempts {wrote}, and its step is of {recorded}"


def parents_go_on_once(history: History) -> Iterator[str]:
    """The step after the `gather` runs again only if a fault may have kept it from being stored."""
    runs, passed = _by_step(history, "ran"), _by_step(history, "passed")
    acknowledged, faults_on = history.by_job("ack"), Exposure(history)
    results = _committed_results(history)
    for submit in (submit for submit in history.events("submit") if submit.get("children")):
        job, owed = submit["job"], [results.get(child) for child in submit["children"]]
        went_on = sorted(runs[job, GO_ON], key=lambda run: run["attempt"])
        if job in acknowledged and not went_on:
            yield f"{job} never went on after its children"
        if not all(map(faults_on, went_on[:-1])):
            yield f"{job} went on {len(went_on)} times, though no fault touched it"
        for got in (event["value"] for event in passed[job, GATHER] if event["value"] != owed):
            yield f"the children of {job} committed {owed}, and it got {got}"


def no_signal_lost(history: History) -> Iterator[str]:
    passed, acknowledged = _by_step(history, "passed"), history.by_job("ack")
    for signal in (signal for signal in history.events("signalled") if signal["count"]):
        job, value = signal["job"], signal["value"]
        got = {event["value"] for event in passed[job, RECEIVE]}
        if got != {value} and (got or job in acknowledged):
            yield f"{job} took the signal {value!r}, and its receive gave {sorted(got)}"


def no_steps_left(history: History) -> Iterator[str]:
    """`none_left` says the same of jobs."""
    return (f"{event['step']} is still in the store" for event in history.events("step_left"))


RULES = (
    recorded_steps_never_run_again,
    step_effects_exactly_once,
    parents_go_on_once,
    no_signal_lost,
    no_steps_left,
)


def _committed_results(history: History) -> dict[str, str]:
    """A commit removes the job, so the result is that of its last attempt."""
    failing = {submit["job"] for submit in history.events("submit") if submit.get("fails")}
    return {
        job: FAILED if job in failing else result_of(job, max(run["attempt"] for run in starts))
        for job, starts in history.by_job("start").items()
    }


def _by_step(history: History, kind: str) -> dict[tuple[str, str], list[Event]]:
    events = defaultdict(list)
    for event in history.events(kind):
        events[event["job"], event["step"]].append(event)
    return events
