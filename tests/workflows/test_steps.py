"""`step` and `sleep`."""

import asyncio
import contextlib
import random
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import pytest

from mistral_sched import (
    InvalidJob,
    Limit,
    Retry,
    SchedulerError,
    SchedulerJob,
    create_scheduler,
    current_job,
)
from mistral_sched.engine import journal
from mistral_sched.records import Edit, Step
from mistral_sched.rules.outcomes import revive
from tests.support.engines import PATIENCE
from tests.workflows.bodies import HOUR, START, error_of, fail, job_of, pass_time, start

pytestmark = pytest.mark.any_store


@dataclass
class Charge:
    amount: Decimal
    parcels: tuple[str, ...]


def charge() -> Charge:
    return Charge(Decimal("1.10"), ("a", "b"))


def test_a_finished_step_is_not_called_again_and_the_code_between_is(manual):
    calls = []

    def body(job):
        calls.append("between")
        job.step("one", calls.append, "one")
        job.sleep("three days", timedelta(days=3))
        job.step("two", calls.append, "two")

    job_id = start(manual, body)
    job = manual.get(job_id)
    assert (job.state, job.waits_for) == ("waiting", "sleep")
    assert job.run_at == START + timedelta(days=3)
    assert pass_time(manual, timedelta(days=3, seconds=-1)) == 0
    assert pass_time(manual, 1) == 1
    assert (calls, manual.get(job_id)) == (["between", "one", "between", "two"], None)


def test_steps_are_known_by_name_so_a_deploy_may_add_and_reorder_them(manual):
    names, calls = ["a", "b"], []

    def body(job):
        values = [job.step(name, lambda n: calls.append(n) or n, name) for name in names]
        job.sleep("deploy", 1)
        return values

    job_id = start(manual, body)
    names[:] = ["new", "b", "a"]
    pass_time(manual, 1)
    assert (manual.result(job_id), calls) == (["new", "b", "a"], ["a", "b", "new"])


def test_a_name_used_twice_fails_the_job_even_if_it_catches_the_error(manual):
    def body(job):
        job.step("x", int)
        with contextlib.suppress(Exception):
            job.sleep("x", 1)

    job_id = start(manual, body, retry=Retry(5))
    assert "two steps named 'x'" in error_of(manual, job_id)


def test_a_name_that_was_stored_as_another_kind_fails_the_job(manual):
    job_id = start(
        manual, lambda job: job.sleep("x", 1) if job.attempt == 1 else job.step("x", int)
    )
    pass_time(manual, 1)
    assert "recorded by sleep(), and is now a step()" in error_of(manual, job_id)


@pytest.mark.parametrize(
    "func", [charge, uuid.uuid4, time.time, lambda: {1: (b"x", None)}, lambda: charge(), set]
)
def test_each_run_gets_an_exact_copy_of_the_value(manual, func):
    seen = []

    def body(job):
        seen.append(job.step("x", func))
        job.sleep("pause", 1)

    start(manual, body)
    pass_time(manual, 1)
    assert seen[0] == seen[1]
    assert type(seen[0]) is type(seen[1]) is type(func())


def test_the_first_run_gets_the_stored_value_and_not_the_object(manual):
    shared = [1]
    assert (
        manual.result(start(manual, lambda job: job.step("x", lambda: shared) is shared)) is False
    )


@pytest.mark.parametrize(
    ("func", "problem"),
    [(threading.Lock, "cannot be written"), (lambda: "x" * 2**24, "is larger than")],
)
def test_a_result_that_cannot_be_stored_fails_the_job_with_no_retry(manual, func, problem):
    job_id = start(manual, lambda job: job.step("x", func), retry=Retry(5))
    assert f"the result of the step 'x' {problem}" in error_of(manual, job_id)


def test_a_step_that_raises_is_not_recorded_and_may_be_tried_again(manual):
    def body(job):
        with contextlib.suppress(RuntimeError):
            job.step("x", fail)
        return job.step("x", int, "7")

    assert manual.result(start(manual, body)) == 7


def test_records_are_read_once_at_a_resume_and_a_step_is_one_write(manual, monkeypatch):
    calls = []

    def body(job):
        for name in ("steps", "change", "get"):
            real = getattr(manual.store, name)
            patch.setattr(
                manual.store, name, lambda *a, n=name, f=real, **k: calls.append(n) or f(*a, **k)
            )
        try:
            for number in range(3 * job.attempt):
                job.step(str(number), int)
        finally:
            patch.undo()
        job.sleep("pause", 1)

    with monkeypatch.context() as patch:
        start(manual, body)
        pass_time(manual, 1)
    assert calls == ["change"] * 3 + ["steps"] + ["change"] * 3


def overtaken(manual, heir_finishes):
    """Another attempt takes the running job, and finishes it or goes on as far as a long sleep."""
    [job] = manual.store.get([current_job().id])
    later = {"captured_at": None, "token": job.token + 1, "run_at": job.run_at + HOUR}
    asleep = Step(job.id, "sleep", "long", job.run_at, "{}")
    assert manual.store.change(
        [Edit(job, None) if heir_finishes else Edit(job, later, steps=[asleep])]
    )


@pytest.mark.parametrize("heir_finishes", [True, False])
def test_an_attempt_that_has_lost_its_job_does_not_replay_what_its_heir_left(manual, heir_finishes):
    """It would find no record of a finished step, or the record of a sleep that is not over."""
    calls = []

    def body(job):
        if job.attempt == 2:
            overtaken(manual, heir_finishes)
        job.step("charge", calls.append, "charged")
        job.sleep("short", 1)
        job.sleep("long", HOUR)
        calls.append("woke")

    start(manual, body)
    pass_time(manual, 1)
    assert calls == ["charged"]


@pytest.mark.parametrize("heir_finishes", [True, False])
def test_after_a_freeze_an_attempt_begins_a_step_only_if_it_still_has_its_job(
    manual, heir_finishes
):
    calls = []

    def body(job):
        manual.store.clock.local.sleep(600)
        job.step("one", calls.append, "one")
        manual.store.clock.local.sleep(600)
        overtaken(manual, heir_finishes)
        job.step("two", calls.append, "two")

    start(manual, body)
    assert calls == ["one"]


def test_an_attempt_that_has_lost_its_job_records_nothing_and_goes_no_further(manual):
    calls = []

    def steal():
        [job] = manual.store.get([current_job().id])
        later = {"captured_at": None, "token": job.token + 1, "run_at": job.run_at + 1}
        assert manual.store.change([Edit(job, later)])

    def body(job):
        with contextlib.suppress(Exception):
            job.step("x", steal)
        calls.append("went on")

    job_id = start(manual, body)
    assert (calls, manual.store.steps(job_id), manual.get(job_id).state) == ([], [], "waiting")


@pytest.mark.parametrize("then", ["return", "step"])
def test_swallowing_a_wait_fails_the_job(manual, then):
    calls = []

    def body(job):
        with contextlib.suppress(BaseException):
            job.sleep("x", 1)
        if then == "step":
            job.step("y", calls.append, 1)

    assert "Let a BaseException pass" in error_of(manual, start(manual, body, retry=Retry(5)))
    assert calls == []


def test_a_wait_passes_except_and_finally_and_uses_no_retry(manual):
    calls = []

    def body(job):
        try:
            for number in range(12):
                job.sleep(str(number), 1)
        except Exception:
            calls.append("caught")
        finally:
            job.step("clean up", calls.append, "cleaned")

    job_id = start(manual, body)
    for _ in range(12):
        assert (len(calls), manual.get(job_id).failures, pass_time(manual, 1)) == (0, 0, 1)
    assert (calls, manual.history()[0].errors) == (["cleaned"], [])


def in_a_generator(job):
    def numbers():
        try:
            yield 1
        finally:
            with contextlib.suppress(BaseException):  # or Python would print it
                job.step("after", int)

    for _ in numbers():
        job.sleep("x", 1)


def in_a_pool(job):
    with ThreadPoolExecutor(1) as pool:
        calls = [pool.submit(job.sleep, "x", 1), pool.submit(job.step, "after", int)]
    return [call.result() for call in calls]


async def behind_a_shield(job):
    try:
        await job.asleep("x", 1)
    finally:
        await asyncio.shield(job.astep("after", int))


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("body", [in_a_generator, in_a_pool, behind_a_shield])
def test_a_step_that_a_passing_wait_sets_off_does_not_count_as_swallowing_it(manual, body):
    job_id = start(manual, body)
    assert (manual.get(job_id).state, pass_time(manual, 1)) == ("waiting", 1)
    assert manual.get(job_id) is None


def test_a_step_that_was_told_to_stop_is_not_recorded_half_done(manual):
    def copy_rows():
        manual.advance(11 if current_job().attempt == 1 else 0)
        return "some" if current_job().should_stop else "all"

    retry = Retry(2, delay=0)
    job_id = start(manual, lambda job: job.step("x", copy_rows), timeout=10, retry=retry)
    assert manual.result(job_id) == "all"


@pytest.mark.stores("sqlite")
def test_a_result_may_be_of_a_class_that_only_the_job_names(manual):
    job = manual.schedule(SchedulerJob.call(choose_a_charge).options(keep=60))
    assert manual.result(job.id) is True


def choose_a_charge() -> bool:
    return current_job().step("x", random.choice, [charge()]) == charge()


def test_a_wake_time_is_stored_once(manual):
    def body(job):
        job.sleep("x", HOUR)
        if job.attempt == 2:
            fail()

    job_id = start(manual, body, retry=Retry(2, delay=0))
    assert (pass_time(manual, HOUR), manual.get(job_id)) == (2, None)


def test_a_sleep_may_name_its_end_and_be_rescheduled(manual):
    job_id = start(manual, lambda job: job.sleep("x", START + timedelta(days=9)))
    assert manual.get(job_id).run_at == START + timedelta(days=9)
    assert manual.reschedule(job_id, 5)
    assert (pass_time(manual, 5), manual.get(job_id)) == (1, None)


def test_timeout_counts_each_stretch_of_running(manual):
    def body(job):
        for number in range(3):
            job.step(f"work {number}", manual.advance, 8)
            job.sleep(f"rest {number}", 100)
        job.step("too long", manual.advance, 11)
        job.step("never", fail)

    job_id = start(manual, body, timeout=10)
    assert [pass_time(manual, 100) for _ in range(3)] == [1, 1, 1]
    assert error_of(manual, job_id) == "timed out after 10 s"


def test_a_finished_step_forgives_earlier_crashes(manual):
    def body(job):
        job.step("x", int)
        return manual.store.get([job.id])[0].crashes

    job = manual.schedule(job_of(body))
    assert manual.store.change([Edit(*manual.store.get([job.id]), {"crashes": 2})])
    assert manual.result(job.id) == 0


def test_steps_stay_while_the_job_is_failed_and_go_when_it_does(manual):
    calls = []

    def body(job):
        job.step("x", calls.append, job.id)
        return len(calls) > 2 or fail()

    retried, purged = start(manual, body), start(manual, body)
    cancelled = start(manual, lambda job: job.sleep("x", 1))
    calls.append("mended")

    assert manual.retry(retried)
    assert (manual.result(retried), manual.purge(), manual.cancel(cancelled)) == (True, 1, True)
    assert (calls, manual.list_jobs()) == ([retried, purged, "mended"], [])


def test_a_cancelled_job_stops_before_its_next_step(manual):
    def body(job):
        job.step("one", manual.cancel, job.id)
        job.step("two", fail)

    start(manual, body)
    assert [record.outcome for record in manual.history()] == ["cancelled"]


WAITS = {
    "sleep": lambda job: job.sleep("x", HOUR),
    "signal": lambda job: job.receive("x"),
    "signal in time": lambda job: job.receive("x", timeout=HOUR),
    "children": lambda job: job.gather("x", [job_of(id, run_after=HOUR)]),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_job_that_is_cancelled_as_its_wait_is_written_does_not_wait(manual, monkeypatch, wait):
    def after_a_cancel(edits, *args, **options):
        monkeypatch.undo()
        assert not manual.cancel(edits[0].job.id)
        return manual.store.change(edits, *args, **options)

    def body(job):
        monkeypatch.setattr(manual.store, "change", after_a_cancel)
        WAITS[wait](job)

    job_id = start(manual, body)
    manual._manual.recorder.run_once()
    assert (manual.list_jobs(), manual.history(id=job_id)[0].outcome) == ([], "cancelled")


@pytest.mark.parametrize("wait", WAITS)
def test_a_waiting_job_keeps_its_serial_turn(manual, wait):
    first = start(manual, WAITS[wait], key="k", serial=True)
    second = start(manual, id, key="k", serial=True)
    assert manual.get(second).blocked
    assert manual.cancel(first)
    assert (manual.run_due(), manual.list_jobs()) == (1, [])


@pytest.mark.parametrize("wait", WAITS)
def test_a_waiting_job_frees_its_slot_and_is_not_replaced_and_does_not_expire(manual, wait):
    limit = Limit("l", concurrent=1)
    job_id = start(manual, WAITS[wait], key="k", limit=limit, expire_after=10)
    for if_waiting in ("skip", "replace"):
        other = start(manual, lambda _: "ran", key="k", if_waiting=if_waiting, limit=limit)
        assert manual.result(other) == "ran"
    pass_time(manual, HOUR - 1)
    manual.signal("x", id=job_id)
    pass_time(manual, 1)
    assert manual.history(id=job_id)[0].outcome == "done"


def test_a_half_done_job_whose_code_was_missing_is_not_skipped(manual):
    job_id = start(manual, lambda job: job.sleep("x", 1), key="k", if_waiting="skip")
    manual.schedule(job_of(id, key="k", run_after=HOUR))
    assert manual.store.change([revive(*manual.store.get([job_id]), "manual", 0)])
    pass_time(manual, 1)
    assert manual.history(id=job_id)[0].outcome == "done"


async def nothing():
    pass


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    ("body", "error"),
    [
        (lambda job: job.step("a", job.step, "b", int), "'b' was begun inside the step 'a'"),
        (lambda job: job.step("a", job.sleep, "b", 1), "'b' was begun inside the step 'a'"),
        (lambda job: job.step("a", nothing), "use await job.astep()"),
        (lambda job: job.step(int, int), "the name of a step or a signal is text"),
        (lambda job: job.step("x" * 201, int), "1 to 200 characters"),
        (lambda job: job.step("\0", int), "with no NUL"),
        (lambda job: job.sleep("a", "1 h"), "a sleep takes seconds or a timedelta"),
        (lambda job: job.sleep("a", START.replace(tzinfo=None)), "with a time zone"),
        (lambda job: job.receive("a", timeout="1 h"), "a timeout takes seconds"),
        (lambda job: job.receive("a", timedelta(seconds=5)), "give a time limit as timeout="),
        (lambda job: job.receive("a", "Verdict"), "takes the signal's type after its name"),
        (lambda job: job.complete_step(None), "only inside a step's function"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(manual, body, error):
    assert error in error_of(manual, start(manual, body))


@pytest.mark.stores("sqlite")
def test_a_step_outside_a_job_is_refused(manual):
    with pytest.raises(SchedulerError, match="only inside a job"):
        current_job().step("x", int)
    kept = []
    start(manual, kept.append)
    with pytest.raises(InvalidJob, match="outside its job, which has ended"):
        kept[0].step("x", fail)


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(("limit", "value"), [("MAX_STEPS", 3), ("MAX_SIZE", 25)])
def test_a_job_is_refused_a_step_past_the_limits(manual, monkeypatch, limit, value):
    monkeypatch.setattr(journal, limit, value)
    job_id = start(manual, lambda job: [job.step(str(n), str, "x" * 8) for n in range(4)])
    assert "go on in a new job" in error_of(manual, job_id)
    assert len(manual.store.steps(job_id)) == 3


@pytest.mark.slow
def test_ten_thousand_steps_are_replayed(manual):
    def body(job):
        total = sum(job.step(str(n), lambda n: n * job.attempt, n) for n in range(10_000))
        job.sleep("x", 0)
        return total

    assert manual.result(start(manual, body)) == sum(range(10_000))


def test_a_wait_lets_the_steps_of_other_tasks_finish(manual):
    calls = []

    async def slow(name):
        calls.append(name)
        await asyncio.sleep(0.05)
        return name

    async def body(job):
        steps = [job.astep(name, slow, name) for name in "ab"]
        return await asyncio.gather(*steps, job.asleep("x", 1), job.astep("c", str, "c"))

    job_id = start(manual, body)
    pass_time(manual, 1)
    assert (manual.result(job_id), sorted(calls)) == (["a", "b", None, "c"], ["a", "b"])


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("kind", ["coroutine", "thread", "cancelled thread"])
def test_a_failure_lets_the_steps_of_other_tasks_finish(manual, kind):
    calls, began, failed = [], threading.Event(), threading.Event()

    def slow():
        calls.append(began.set())
        failed.wait(PATIENCE)

    async def slow_coroutine():
        await asyncio.to_thread(slow)

    async def body(job):
        step = job.astep("slow", slow_coroutine if kind == "coroutine" else slow)
        other = asyncio.create_task(step)
        if job.attempt == 1:
            await asyncio.to_thread(began.wait, PATIENCE)
            if kind == "cancelled thread":
                other.cancel()
                await asyncio.wait([other])
            threading.Timer(0.02, failed.set).start()
            fail()
        await other

    job_id = start(manual, body, retry=Retry(2, delay=0))
    assert (manual.result(job_id), len(calls)) == (None, 1)


@pytest.mark.stores("sqlite")
def test_a_step_that_is_tried_again_after_a_cancel_waits_for_its_thread(manual):
    calls, began, go_on = [], threading.Event(), threading.Event()

    def slow():
        calls.append(began.set())
        return go_on.wait(PATIENCE)

    async def body(job):
        first = asyncio.create_task(job.astep("slow", slow))
        await asyncio.to_thread(began.wait, PATIENCE)
        first.cancel()
        await asyncio.wait([first])
        asyncio.get_running_loop().call_later(0.02, go_on.set)
        return await job.astep("slow", slow)

    assert (manual.result(start(manual, body)), len(calls)) == (True, 1)


@pytest.mark.stores("sqlite")
def test_the_legacy_scheduler_refuses_each_by_name(url):
    calls = {"step": [int], "sleep": [1], "receive": [], "gather": [[]]}
    with create_scheduler(url, scheduler_type="legacy", fixed_delay=0.02) as legacy:
        with pytest.raises(InvalidJob, match="legacy scheduler has no signal"):
            legacy.signal("x", key="k")
        for name, args in calls.items():
            job = job_of(lambda job, n=name, a=args: getattr(job, n)("x", *a), keep=None)
            with pytest.raises(SchedulerError, match=f"legacy scheduler has no {name};"):
                legacy.wait(legacy.schedule(job).id, 30)


CHECKED = """\
from mistral_sched import current_job
def charge(order: int) -> float: ...
async def acharge(order: int) -> float: ...
async def flow() -> None:
    job = current_job()
    job.step("a", charge, "7")
    a: str = job.step("a", charge, 7)
    b: str = job.receive("b", int)
    await job.astep("c", acharge)
    c: str = await job.astep("c", acharge, 7)
    d: str = await job.areceive("d", int)
    e: int = job.receive("e", int | None)
    right: list[float] = [job.step("e", charge, 7), await job.astep("f", acharge, order=7)]
    right = [await job.astep("g", charge, 7), job.receive("h", float, timeout=1)]
    right = job.receive("i", list[float])
    job.receive("j", int | None), job.receive("k")
"""


@pytest.mark.slow
def test_mypy_checks_the_arguments_and_knows_the_results(tmp_path):
    (user := tmp_path / "user.py").write_text(CHECKED.replace("...", "return 1"))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(user)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    errors = [line.split(":")[1] for line in done.stdout.splitlines() if ": error:" in line]
    assert errors == ["6", "7", "8", "9", "10", "11", "12"], done.stdout + done.stderr
