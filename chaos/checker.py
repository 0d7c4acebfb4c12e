"""Judges a history. It imports nothing from the scheduler, and believes only what jobs saw."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from chaos.history import Event, History

Rule = Callable[[History], Iterable[str]]
"""Describes each violation that it finds."""

MARGIN = 1.0
"""An outcome takes a moment to be stored, and an engine a moment to recover after a fault."""
RESUME_WITHIN = 25.0


def none_lost(history: History) -> Iterator[str]:
    for job in history.by_job("ack").keys() - _finished(history):
        yield f"{job} was acknowledged and never finished"


def none_left(history: History) -> Iterator[str]:
    for event in history.events("left"):
        yield f"{event['job']} is still in the store, {event['state']}: {event['error']}"


def none_early(history: History) -> Iterator[str]:
    submitted = history.by_job("submit")
    for start in history.events("start"):
        job = start["job"]
        if job in submitted and (early := submitted[job][0]["due"] - start["time"]) > 0:
            yield f"{job} started {1000 * early:.3f} ms early"


def none_unasked(history: History) -> Iterator[str]:
    submitted, acknowledged = history.by_job("submit"), history.by_job("ack")
    for job in history.by_job("start"):
        if job not in submitted:
            yield f"{job} ran, and was never scheduled"
        elif submitted[job][0].get("tentative") and job not in acknowledged:
            yield f"{job} ran, and its transaction never committed"


def effects_exactly_once(history: History) -> Iterator[str]:
    effects, starts = history.by_job("effect"), history.by_job("start")
    for submit in history.events("submit"):
        job = submit["job"]
        if submit.get("has_effect") and job in starts and len(effects.get(job, ())) != 1:
            yield f"{job} had its effect {len(effects.get(job, ()))} times"


def only_the_last_attempt_commits(history: History) -> Iterator[str]:
    """A commit removes the job, so a later attempt must have been given it before."""
    starts = history.by_job("start")
    for effect in history.events("effect"):
        job, attempt = effect["job"], effect["attempt"]
        if any(start["attempt"] > attempt for start in starts.get(job, ())):
            yield f"attempt {attempt} of {job} committed after it had lost the job"


def result_of(job: str, attempt: int) -> str:
    """The stamp on a kept job's result."""
    return f"attempt {attempt} of {job}"


def one_record_of_the_attempt_that_committed(history: History) -> Iterator[str]:
    """That is the one whose effect is there, or else the last: a commit removes the job."""
    kept = {submit["job"] for submit in history.events("submit") if submit.get("kept")}
    owed = kept & _finished(history)
    records, effects, starts = map(history.by_job, ("record", "effect", "start"))
    for job in records.keys() - owed:
        yield f"{job} has a record, and is not a kept job that finished"
    for job in owed:
        attempt = max(run["attempt"] for run in effects.get(job) or starts[job])
        found = [(record["attempt"], record["result"]) for record in records.get(job, ())]
        if found != [(attempt, result_of(job, attempt))]:
            yield f"attempt {attempt} of {job} committed, and its records are {found}"


def values_arrive_unchanged(history: History) -> Iterator[str]:
    """Compares each side's `values.describe`. A description that is missing never matches."""
    submitted, returned = history.by_job("submit"), history.by_job("returned")
    for start in history.events("start"):
        job, got = start["job"], start.get("cargo")
        if job in submitted and ((sent := submitted[job][0].get("cargo")) != got or not sent):
            yield f"{job} was called with {sent}, and got {got}"
    for record in history.events("record"):
        job, got = record["job"], record.get("value")
        gave = {
            run["value"] for run in returned.get(job, ()) if run["attempt"] == record["attempt"]
        }
        if gave != {got}:
            yield f"{job} returned {' and '.join(gave) or 'nothing'}, and result() gave {got}"


def typed_calls_are_tried(history: History) -> Iterator[str]:
    """Without them, `values_arrive_unchanged` would pass on None and strings alone."""
    typed = typed_jobs(history)
    if typed.isdisjoint(history.by_job("start")):
        yield "no typed job ran"
    if (recorded := history.by_job("record")) and typed.isdisjoint(recorded):
        yield "jobs left records, and none of them was typed"


def typed_jobs(history: History) -> set[str]:
    return {submit["job"] for submit in history.events("submit") if submit.get("typed")}


def repeats_only_around_faults(history: History) -> Iterator[str]:
    for start, faults in repeated_runs(history):
        if not faults:
            yield f"{start['job']} ran again, though no fault touched its run in {start['pid']}"


def work_resumes_after_promotion(history: History) -> Iterator[str]:
    for pause in pauses(history):
        if pause.seconds > RESUME_WITHIN:
            yield f"engine {pause.pid} did no new work for {pause.seconds:.1f} s after a promotion"


def no_defects(history: History) -> Iterator[str]:
    return (event["what"] for event in history.events("defect"))


RULES: tuple[Rule, ...] = (
    none_lost,
    none_left,
    none_early,
    none_unasked,
    effects_exactly_once,
    only_the_last_attempt_commits,
    one_record_of_the_attempt_that_committed,
    values_arrive_unchanged,
    repeats_only_around_faults,
    work_resumes_after_promotion,
    no_defects,
)
"""These hold for any part of a run. `typed_calls_are_tried` holds only for a whole one."""


def check(history: History, rules: Iterable[Rule] = RULES) -> dict[str, list[str]]:
    """The violations of each rule, by its name."""
    return {rule.__name__: sorted(rule(history)) for rule in rules}


def repeated_runs(history: History) -> Iterator[tuple[Event, list[Event]]]:
    """The start of each run that another one superseded, and the faults that could explain it."""
    faults_on = Exposure(history)
    # A job that asks for another run, as by raising under a retry policy, says so at its end.
    asked = {_run(end) for end in _ends(history) if end.get("again")}
    asked |= {_run(conflict) for conflict in history.events("conflict")}
    for starts in history.by_job("start").values():
        # By attempt: a process frozen just before a job's first line starts it after its heir.
        for start in sorted(starts, key=lambda start: start["attempt"])[:-1]:
            if _run(start) not in asked:
                yield start, faults_on(start)


class Pause(NamedTuple):
    pid: int
    seconds: float
    resumed: bool
    """If not, the engine was replaced after that long, or is still stuck."""


def pauses(history: History) -> Iterator[Pause]:
    """For each promotion and each engine, the time until it started a job scheduled since.

    Each engine counts by itself, or a new process would hide one that is stuck.
    """
    submitted = {submit["job"]: submit["time"] for submit in history.events("submit")}
    gone = {event["process"]: event["time"] for event in history.events("gone")}
    for promotion in history.events("promotion"):
        promoted, first_starts = promotion["time"], {}
        for start in history.events("start"):
            if submitted.get(start["job"], -math.inf) > promoted:
                first_starts.setdefault(start["pid"], start["time"])
        for pid in promotion["pids"]:
            ended = first_starts.get(pid, gone.get(pid, math.inf))
            yield Pause(pid, ended - promoted, pid in first_starts)


class Exposure:
    """Finds the faults that hit a run's own process while it ran."""

    def __init__(self, history: History) -> None:
        self._ends = {_run(end): end["time"] for end in _ends(history)}
        self._faults: dict[int, list[Event]] = {}
        for fault in history.events("fault"):
            for pid in fault["pids"]:
                self._faults.setdefault(pid, []).append(fault)

    def end_of(self, start: Event) -> float:
        return self._ends.get(_run(start), math.inf)

    def __call__(self, start: Event) -> list[Event]:
        began, ended = start["time"], self.end_of(start)
        return [
            fault
            for fault in self._faults.get(start["pid"], ())
            if ended >= fault["began"] - MARGIN
            # A pod that is deleted as it starts may still start, and be killed seconds later.
            and (began <= fault["time"] + MARGIN or start["pid"] in fault.get("doomed", ()))
        ]


def _finished(history: History) -> set[str]:
    # A job may be killed between its commit and its end.
    return history.by_job("end").keys() | history.by_job("effect").keys()


def _ends(history: History) -> list[Event]:
    """Of runs, whether or not they finished their job."""
    return history.events("end") + history.events("unfinished")


def _run(event: Event) -> tuple[str, int, int]:
    return event["job"], event["pid"], event["attempt"]
