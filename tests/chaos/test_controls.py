"""Each rule for the job controls passes a sound history, and catches a bad one."""

import pytest

from chaos.checker import check
from chaos.history import History
from chaos.workloads.controls import Controlled
from tests.chaos.test_checker import event, fault, run


def pair(first_at, second_at, key="serial-0"):
    return [
        {**entry, "job": job}
        for job, time in (("first", first_at), ("second", second_at))
        for entry in (event("submit", 0, key=key), *run(time))
    ]


def merged(began=5, unripe=1):
    return [*pair(10, 10, "skip-0"), event("merged", 30, key="skip-0", began=began, unripe=unripe)]


def ticks(**due_by_id):
    return [event("tick", due, id=id, due=due) for id, due in due_by_id.items()]


FAILURE = run(10, again=True)
CANCELLED = [event("cancelled", 5)]
MOVED = [event("moved", 5, due=20)]
LINE = [event("line", 1, key="serial-0", jobs=["first", "second"])]


@pytest.mark.parametrize(
    ("rule", "sound", "bad"),
    [
        ("retries_wait_and_succeed", FAILURE + run(12, attempt=2), FAILURE),
        ("retries_wait_and_succeed", run(10), FAILURE + run(11.1, attempt=2)),
        ("changes_hold", CANCELLED + run(10) + fault(4, 10), CANCELLED + run(10)),
        ("changes_hold", MOVED + run(20), MOVED + run(19)),
        ("merging_loses_nothing", merged(), merged(began=11)),
        ("merging_leaves_one", merged(), merged(unripe=2)),
        ("serial_jobs_take_turns", pair(10, 11), pair(10, 10.5)),
        ("serial_jobs_keep_their_order", LINE + pair(10, 20), LINE + pair(20, 10)),
        ("one_run_for_each_tick", ticks(a=1, b=9.5) * 2, ticks(a=1, b=1)),
        ("one_run_for_each_tick", [], ticks(a=1, b=1.7)),
    ],
)
def test_a_rule_catches_what_it_is_for(rule, sound, bad):
    def broken(events):
        return [name for name, found in check(History(events), Controlled.rules).items() if found]

    assert (broken(sound), broken(bad)) == ([], [rule])
