"""Steps, sleeps, signals and children."""

from decimal import Decimal
from uuid import uuid4

import pytest

from mistral_sched import Retry, SchedulerJob
from mistral_sched.records import Edit, Step
from mistral_sched.stores.queries import Filter
from mistral_sched.testing.waiting import wait_until

from . import jobs
from .controls import default_only
from .harness import HOUR, call, finish, ids, started
from .interface import NOW, new_job


def step(name, kind="step", job_id="a"):
    return Step(job_id, kind, name, NOW + 0.000001, '"\\u00e9\\n"', "app.é")


def test_steps_are_written_with_an_edit_and_go_with_their_job(bare_store):
    a, ab = new_job("a", has_steps=True), new_job("ab", has_steps=True)
    bare_store.insert([a, ab])
    steps = [step(name) for name in ("x", "X", "x ", "x/é😀", "xy")] + [step("x", "signal")]
    edits = [Edit(a, {"progress": "1"}, steps=steps), Edit(ab, {}, steps=[step("x", job_id="ab")])]
    assert bare_store.change(edits) == {"a", "ab"}
    assert bare_store.change([Edit(a.changed({"token": 5}), {}, steps=[step("late")])]) == set()

    assert sorted(bare_store.steps("a")) == sorted(steps)
    assert sorted(found.name for found in bare_store.steps("a", "step", "x/")) == ["x/é😀"]
    assert bare_store.steps("a", "step", "x", 1) == [step("x")]
    again = step("x", "signal")._replace(value=None)
    assert bare_store.change([Edit(a, {}, steps=[again], dropped=[again.key, step("X").key])])
    assert (bare_store.steps("a", "signal"), bare_store.steps("a", "step", "X")) == ([again], [])

    assert bare_store.change([Edit(a, None, steps=[step("a", "child_result", "ab")])]) == {"a"}
    assert (bare_store.steps("a"), len(bare_store.steps("ab"))) == ([], 2)


def test_a_token_finds_steps_only_while_the_job_runs_with_it(bare_store):
    bare_store.insert([job := new_job("a", has_steps=True)])
    assert bare_store.change([Edit(job, {}, steps=[step("x")])])
    assert bare_store.steps("a", token=0) == []

    assert bare_store.change([Edit(job, {"owner": "me", "captured_at": NOW, "token": 1})])
    assert [bare_store.steps("a", token=token) for token in (0, 1)] == [[], [step("x")]]


def test_a_signal_makes_a_removal_or_a_wait_miss_that_did_not_know_of_it(bare_store):
    bare_store.insert([job := new_job("a")])
    assert bare_store.change([Edit(job, {"signals": 1}, steps=[step("x", "signal")])]) == {"a"}

    assert bare_store.change([Edit(job, None)]) == set()
    assert bare_store.change([Edit(job, {"signals": 0})]) == set()
    assert bare_store.change([Edit(job, {"progress": "1"})]) == {"a"}
    assert bare_store.change([Edit(job.changed({"signals": 1}), None)]) == {"a"}
    assert bare_store.steps("a") == []


def test_jobs_are_found_by_the_prefix_of_their_ids(bare_store):
    bare_store.insert([new_job(job_id) for job_id in ("a9", "b0", "b1", "bf", "c0")])
    where = Filter(id_prefix="b")
    assert ids(bare_store.find(where, None, order="id").jobs) == ["b0", "b1", "bf"]
    assert ids(bare_store.find(where, 1, order="id", reverse=True).jobs) == ["bf"]


@default_only
@pytest.mark.parametrize("flow", [jobs.order_flow, jobs.async_order_flow])
def test_a_workflow_goes_through_each_kind_of_step(scheduler, client, journal, flow):
    order = uuid4()
    job = scheduler.schedule(SchedulerJob.call(flow, order, 3).options(key="k", keep=HOUR))
    wait_until(lambda: scheduler.get(job.id).waits_for == "signal", message="the receive")

    assert client.signal("extra", Decimal("0.5"), key="k") == 1

    assert scheduler.result(job.id, jobs.PATIENCE) == [jobs.Invoice(order, Decimal("1.5"))] * 3
    assert (journal.values, scheduler.list_jobs()) == (["first"], [])


@default_only
def test_a_stopping_engine_hands_a_job_over_between_two_steps(scheduler, make, journal):
    job = scheduler.schedule(call(jobs.step_on))
    wait_until(lambda: len(journal.values) > 2, message="some steps")

    scheduler.stop(graceful=True)
    assert (scheduler.get(job.id).state, scheduler.get(job.id).failures) == ("waiting", 0)
    journal.gate.set()
    finish(started(make()), job)

    assert journal.values == list(range(len(journal.values)))


@default_only
def test_retries_are_counted_from_the_last_finished_step(scheduler, journal):
    job = call(jobs.fail_after_each_step).options(retry=Retry(2, delay=0))
    finish(scheduler, scheduler.schedule(job))
    assert journal.values == [0, 0, 1, 1, 2, 2]
