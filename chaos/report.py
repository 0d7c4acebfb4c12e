"""A run's figures and its verdict, as Markdown."""

from __future__ import annotations

from collections import Counter

from chaos.admission import paused_spans
from chaos.checker import Exposure, pauses, repeated_runs, typed_jobs
from chaos.faults import FAULTS
from chaos.history import History
from chaos.workflow_rules import TIMED_OUT

_EXAMPLES = 5


def markdown(title: str, history: History, violations: dict[str, list[str]]) -> str:
    rows = _figures(history) | {
        f"Violations of `{rule}`": f"{len(found):,}" for rule, found in violations.items()
    }
    lines = [f"| | {title} |", "|---|---|", *(f"| {k} | {v} |" for k, v in rows.items()), ""]
    lines += [f"- {text}" for found in violations.values() for text in found[:_EXAMPLES]]
    return "\n".join(lines) + "\n"


def _figures(history: History) -> dict[str, str]:
    starts, submitted = history.events("start"), history.by_job("submit")
    if not starts:
        return {"Jobs started": "0"}
    limited = {job for job, events in submitted.items() if events[0].get("limit")}
    pausable = {job for job, events in submitted.items() if events[0].get("pausable")}
    nested = {job for job, events in submitted.items() if events[0].get("nested")}
    prompt = submitted.keys() - limited - pausable - nested or submitted  # those are late by design
    late = sorted(
        runs[0]["time"] - submitted[job][0]["due"]
        for job, runs in history.by_job("start").items()
        if job in prompt
    )
    order = [*FAULTS, "no fault"]
    blamed = Counter(
        min((fault["name"] for fault in faults), key=order.index, default="no fault")
        for _, faults in repeated_runs(history)
    )
    faults_on, acknowledged = Exposure(history), history.by_job("ack")
    undone = sum(
        bool(events[0].get("tentative")) and job not in acknowledged
        for job, events in submitted.items()
    )
    typed = typed_jobs(history)
    figures = {
        "Duration": f"{starts[-1]['time'] - starts[0]['time']:.0f} s",
        "Jobs acknowledged": f"{len(acknowledged):,}",
        "Effects through `complete(session)`": f"{len(history.events('effect')):,}",
        "Records of kept jobs": f"{len(history.events('record')):,}",
        "Typed jobs that ran, and their results read": ", ".join(
            f"{len(typed & history.by_job(kind).keys()):,}" for kind in ("start", "record")
        ),
        "Jobs whose transaction did not commit": f"{undone:,}",
        "Faults": _breakdown(Counter(fault["name"] for fault in history.events("fault"))),
        "Runs near a fault": f"{sum(bool(faults_on(s)) for s in starts) / len(starts):.0%}",
        "Repeated runs": _breakdown(blamed),
        "Lateness: median, p99, worst": ", ".join(
            f"{late[int(share * (len(late) - 1))]:.3f} s" for share in (0.5, 0.99, 1)
        ),
    }
    if limited:
        figures["Jobs under a limit"] = f"{len(limited):,}"
    if pausable:
        spans, dues = paused_spans(history), [submitted[job][0]["due"] for job in pausable]
        held = sum(began < due < ended for due in dues for began, ended in spans)
        figures["Pauses, and jobs that fell due in one"] = f"{len(spans):,}, {held:,}"
    if nested:
        figures |= _workflow_figures(history, nested)
    if conflicts := history.events("conflict"):
        figures["Conflicts that jobs let escape"] = _breakdown(
            Counter(conflict["error"] for conflict in conflicts)
        )
    if resumed := sorted(pause.seconds for pause in pauses(history) if pause.resumed):
        figures["From a promotion to an engine's new work: median, worst"] = (
            f"{resumed[len(resumed) // 2]:.1f} s, {resumed[-1]:.1f} s"
        )
    return figures


def _workflow_figures(history: History, nested: set[str]) -> dict[str, str]:
    started, steps = history.by_job("start").keys(), history.events("ran")
    roots = {
        submit["job"] for submit in history.events("submit") if submit.get("children")
    } - nested
    counted = Counter("taken" if s["count"] else "refused" for s in history.events("signalled"))
    timed_out = {event["job"] for event in history.events("passed") if event["value"] == TIMED_OUT}
    return {
        "Workflows that ran: roots, nested": ", ".join(
            f"{len(jobs & started):,}" for jobs in (roots, nested)
        ),
        "Steps that ran": _breakdown(Counter(run["step"] for run in steps)),
        "Signals": _breakdown(counted),
        "Waits for a signal that timed out": f"{len(timed_out):,}",
    }


def _breakdown(counts: Counter[str]) -> str:
    parts = ", ".join(f"{name} {count:,}" for name, count in counts.most_common())
    return f"{counts.total():,} ({parts})" if counts else "0"
