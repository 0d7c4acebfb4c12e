"""Each rule for workflows passes a sound history, and catches the one thing that it is for."""

import pytest

from chaos import workflow_rules
from chaos.checker import check, result_of
from chaos.history import History
from chaos.rigs import RIGS
from chaos.rigs.base import Rig
from chaos.workflow_rules import COMMIT, FAILED, GATHER, GO_ON, RECEIVE, TIMED_OUT
from chaos.workloads.workflows import stored_steps
from mistral_sched import SchedulerJob, create_scheduler
from tests.chaos.test_checker import A, B, broken_rules, event, fault, run, scheduled


def ran(time, step="work", attempt=1, pid=A):
    return [
        event("ran", time, pid, step=step, attempt=attempt),
        event("unfinished", time + 1, pid, attempt=attempt, again=True),
    ]


def passed(time, value, step="work"):
    return [event("passed", time, step=step, value=value)]


def rows(*attempts):
    return [event("step_row", 99, attempt=attempt) for attempt in attempts]


def child(name, attempts=1, fails=False):
    starts = [event("start", n, job=name, attempt=n) for n in range(1, attempts + 1)]
    return [event("submit", 0, job=name, fails=fails), *starts]


def gathered(*results):
    return passed(9, list(results), GATHER)


def signalled(value, count=1):
    return [event("signalled", 5, value=value, count=count)]


def received(value):
    return passed(10, value, RECEIVE)


ACK = [event("ack", 1)]
RECORDED = ran(10) + passed(11, 1)
BY_ITS_HEIR = ran(20, attempt=2, pid=B) + passed(21, 2)
COMMITTED = passed(11, 2, COMMIT)
FIRST, SECOND = result_of("a", 2), result_of("b", 1)
PARENT = [event("submit", 0, children=["a", "b"]), *child("a", attempts=2)]
WENT_ON = ran(10, GO_ON)
FAMILY = PARENT + child("b") + ACK
DONE = FAMILY + gathered(FIRST, SECOND) + WENT_ON
AGAIN = ran(20, GO_ON, attempt=2, pid=B)

STEPS, EFFECTS = "recorded_steps_never_run_again", "step_effects_exactly_once"
PARENTS, SIGNALS = "parents_go_on_once", "no_signal_lost"


@pytest.mark.parametrize(
    ("rule", "sound", "bad"),
    [
        (STEPS, RECORDED + passed(20, 1), RECORDED + passed(20, 2)),
        (STEPS, ran(10) + BY_ITS_HEIR, RECORDED + ran(20, attempt=2) + fault(0, 99)),
        (STEPS, BY_ITS_HEIR + ran(30) + fault(10, 30), BY_ITS_HEIR + ran(30)),
        (STEPS, RECORDED, RECORDED + ran(12)),
        (STEPS, 2 * received(TIMED_OUT), received(TIMED_OUT) + received("late")),
        (EFFECTS, COMMITTED + rows(2), COMMITTED),
        (EFFECTS, COMMITTED + rows(2), COMMITTED + rows(1)),
        (EFFECTS, rows(1), rows(1, 2)),
        (PARENTS, PARENT, FAMILY),
        (PARENTS, DONE + AGAIN + fault(10, 19), DONE + AGAIN),
        (PARENTS, DONE, DONE + AGAIN + fault(13, 19)),
        (PARENTS, DONE, FAMILY + gathered(result_of("a", 1), SECOND) + WENT_ON),
        (PARENTS, DONE, FAMILY + gathered(SECOND, FIRST) + WENT_ON),
        (PARENTS, DONE, PARENT + gathered(FIRST, SECOND)),
        (
            PARENTS,
            PARENT + child("b", fails=True) + gathered(FIRST, FAILED),
            PARENT + child("b") + gathered(FIRST, FAILED),
        ),
        (SIGNALS, signalled("x"), signalled("x") + ACK),
        (SIGNALS, signalled("x", 0) + received(TIMED_OUT), signalled("x") + received(TIMED_OUT)),
        (
            SIGNALS,
            signalled("x") + signalled("y", 0) + received("x"),
            signalled("x") + signalled("y") + received("x"),
        ),
        ("no_steps_left", [], [event("step_left", 99, step="id/step/work")]),
    ],
)
def test_a_rule_catches_what_it_is_for(rule, sound, bad):
    def broken(events):
        violations = check(History(events), workflow_rules.RULES)
        return [name for name, found in violations.items() if found]

    assert (broken(sound), broken(bad)) == ([], [rule])


@pytest.mark.parametrize(
    ("again", "later", "broken"),
    [
        (True, run(20, attempt=2), set()),
        (True, [], {"none_lost"}),
        (False, run(20, attempt=2) + fault(10, 19), set()),
        (False, run(20, attempt=2) + fault(13, 19), {"repeats_only_around_faults"}),
    ],
)
def test_a_wait_ends_a_run_but_not_its_job(again, later, broken):
    first = [*run(10)[:1], event("unfinished", 11, attempt=1, again=again)]

    assert broken_rules(scheduled() + first + later) == broken


@pytest.mark.slow
@pytest.mark.parametrize("name", ["postgresql", "mariadb", "etcd"])
def test_a_step_that_is_left_is_found(name, tmp_path):
    with Rig(tmp_path) as rig:
        RIGS[name](rig)
        client = create_scheduler(rig.url)
        rig.callback(client.stop)
        job = client.schedule(SchedulerJob(3600, func_name=print))
        assert stored_steps(rig) == []

        client.signal("early", id=job.id)

        [step] = stored_steps(rig)
        assert f"{job.id}/signal/" in step
