"""Each of the checker's rules passes a sound history, and catches the one thing that it is for."""

import subprocess
import sys
from pathlib import Path

import pytest

from chaos.checker import check, result_of
from chaos.history import History, Recent, Tally

A, B = 100, 200


def event(kind, time, pid=A, **details):
    return {"kind": kind, "time": time, "pid": pid, "job": "job", **details}


def scheduled(**promises):
    return [event("submit", 0, due=10, cargo="sent", **promises), event("ack", 1)]


def run(time, pid=A, attempt=1, **ending):
    return [
        event("start", time, pid, attempt=attempt, cargo="sent"),
        event("end", time + 1, pid, attempt=attempt, **ending),
    ]


def fault(began, ended, pid=A):
    return [event("fault", ended, name="freeze", began=began, pids=[pid])]


def deletion(time, pod):
    return [event("fault", time, name="delete-pod", began=time, pids=[A, B], doomed=[pod])]


def effect(attempt):
    return [event("effect", 99, attempt=attempt)]


def promotion(time):
    return [event("promotion", time, pids=[A])]


def gone(time):
    return [event("gone", time, process=A)]


def conflict(attempt):
    return [event("conflict", 10.5, attempt=attempt)]


def record(attempt, result_from=None):
    result = result_of("job", result_from or attempt)
    return [
        event("returned", 98, attempt=attempt, value=result),
        event("record", 99, attempt=attempt, result=result, value=result),
    ]


TWICE = [*run(10), *run(20, B, attempt=2)]
WITH_EFFECT = scheduled(has_effect=True, tentative=True)
KEPT = scheduled(kept=True)
KEPT_AND_STOLEN = KEPT + TWICE + fault(10, 19)
RECORDS = "one_record_of_the_attempt_that_committed"


def broken_rules(events):
    return {rule for rule, violations in check(History(events)).items() if violations}


@pytest.mark.parametrize(
    "events",
    [
        pytest.param(scheduled() + run(10), id="on time"),
        pytest.param(scheduled()[:1], id="unacknowledged and lost"),
        pytest.param(scheduled()[:1] + run(10), id="unacknowledged and run"),
        pytest.param(scheduled() + TWICE + fault(10.5, 19), id="frozen while running"),
        pytest.param(scheduled() + TWICE + fault(11.5, 19), id="frozen before recording"),
        pytest.param(scheduled() + TWICE[:1] + TWICE[2:] + fault(15, 16), id="killed"),
        pytest.param(
            scheduled() + run(30) + run(20, B, attempt=2) + fault(10, 30),
            id="thawed after its heir",
        ),
        pytest.param(scheduled() + TWICE + deletion(5, A), id="started in a deleted pod"),
        pytest.param(scheduled() + run(10, again=True) + run(20, attempt=2), id="asked for"),
        pytest.param(WITH_EFFECT + TWICE + fault(10, 19) + effect(2), id="fenced"),
        pytest.param(WITH_EFFECT + run(10)[:1] + effect(1), id="killed after its commit"),
        pytest.param(WITH_EFFECT + TWICE + conflict(1) + effect(2), id="repeated for a conflict"),
        pytest.param(KEPT_AND_STOLEN + record(2), id="recorded by its heir"),
        pytest.param(KEPT + run(10)[:1] + effect(1) + record(1), id="recorded, then killed"),
        pytest.param(KEPT[:1], id="kept, but never stored"),
        pytest.param(promotion(-1) + scheduled() + run(24), id="resumed in time"),
        pytest.param(promotion(-1) + gone(20), id="killed before it had to resume"),
    ],
)
def test_sound_history_passes(events):
    assert broken_rules(events) == set()


@pytest.mark.parametrize(
    ("rule", "events"),
    [
        ("none_lost", scheduled()),
        ("none_lost", scheduled() + run(10)[:1] + fault(10, 12)),
        ("none_left", [*scheduled(), *run(10), event("left", 99, state="failed", error="oops")]),
        ("none_early", scheduled() + run(9.9999)),
        ("none_early", scheduled()[:1] + run(9)),
        ("none_unasked", run(10)),
        ("none_unasked", scheduled(tentative=True)[:1] + run(10)),
        ("effects_exactly_once", WITH_EFFECT + run(10)),
        ("effects_exactly_once", WITH_EFFECT + run(10) + effect(1) + effect(1)),
        ("only_the_last_attempt_commits", WITH_EFFECT + TWICE + fault(10, 19) + effect(1)),
        (RECORDS, KEPT + run(10)),
        (RECORDS, KEPT + run(10)[:1] + effect(1)),
        (RECORDS, KEPT + run(10) + record(1) + record(1)),
        (RECORDS, KEPT_AND_STOLEN + record(1)),
        (RECORDS, KEPT_AND_STOLEN + record(2, result_from=1)),
        (RECORDS, KEPT_AND_STOLEN + record(1, result_from=2)),
        (RECORDS, KEPT[:1] + record(1)),
        (RECORDS, scheduled() + run(10) + record(1)),
        ("repeats_only_around_faults", scheduled() + TWICE),
        ("repeats_only_around_faults", scheduled() + run(10) + run(10, B)),
        ("repeats_only_around_faults", scheduled() + TWICE + fault(10, 25, B)),
        ("repeats_only_around_faults", scheduled() + TWICE + fault(5, 8) + fault(13, 19)),
        ("repeats_only_around_faults", scheduled() + TWICE + conflict(2)),
        ("repeats_only_around_faults", scheduled() + TWICE + deletion(5, B)),
        ("repeats_only_around_faults", scheduled() + TWICE + deletion(13, A)),
        ("work_resumes_after_promotion", promotion(-1) + scheduled() + run(24.1)),
        ("work_resumes_after_promotion", promotion(-1) + scheduled() + run(10, B)),
        ("work_resumes_after_promotion", scheduled() + promotion(5) + run(10)),
        ("work_resumes_after_promotion", promotion(-1) + gone(30)),
        ("no_defects", [event("defect", 5, what="a process died")]),
    ],
)
def test_violation_breaks_its_rule_and_no_other(rule, events):
    assert broken_rules(events) == {rule}


def test_line_torn_by_a_kill_is_left_out(tmp_path):
    line = '{"kind": "ack", "time": 1, "job": "job"}\n'
    path, tally = tmp_path / "1.history", Tally(tmp_path, "ack")
    path.write_text(line + line[:20])
    assert tally.count() == len(History.read(tmp_path).events("ack")) == 1

    path.write_text(2 * line)
    assert tally.count() == 2


def test_recent_history_begins_with_the_line_that_was_being_written(tmp_path):
    old, new = (f'{{"kind": "ack", "time": {time}}}\n' for time in (1, 2))
    path = tmp_path / "1.history"
    path.write_text(old + new[:9])
    recent = Recent(tmp_path)
    path.write_text(old + new + new[:9])

    assert recent.read().events("ack") == [{"kind": "ack", "time": 2}]


def test_checker_imports_nothing_of_the_scheduler():
    modules = "chaos.admission, chaos.checker, chaos.workflow_rules"
    code = f"import {modules}, sys; sys.exit('mistral_sched' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
