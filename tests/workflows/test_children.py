"""`gather`."""

import contextlib
from dataclasses import dataclass
from decimal import Decimal

import pytest

from mistral_sched import JobCancelled, JobExpired, JobFailed, Limit, Retry, SchedulerJob
from mistral_sched.engine import children
from mistral_sched.records import Edit, State
from mistral_sched.rules.outcomes import revive
from mistral_sched.stores.queries import Filter
from mistral_sched.testing import ManualScheduler
from tests.workflows.bodies import HOUR, error_of, fail, job_of, pass_time, start

pytestmark = pytest.mark.any_store


def price(number: int) -> Decimal:
    return Decimal(number) / 2


@dataclass
class Label:
    number: int


def make_label(number: int) -> Label:
    return Label(number)


def print_label(number: int) -> Label:
    return Label(number)


def mended_job():
    return "mended"


def gathering(*jobs, **options):
    return lambda job: job.gather("all", jobs, **options)


def flaky(mended):
    return lambda _: mended[0] if mended else fail()


def children_of(manual, parent):
    return sorted(job.id for job in manual.list_jobs() if job.parent == parent)


def test_the_results_come_in_order_and_the_parent_goes_on_once(manual):
    runs = []

    def body(job):
        jobs = [SchedulerJob.call(price, n).options(run_after=3 - n, queue="q") for n in range(3)]
        runs.append(job.gather("all", [*jobs, job_of(lambda _: (1, 2), keep=None)]))

    parent = start(manual, body)
    assert (manual.get(parent).waits_for, len(children_of(manual, parent))) == ("children", 3)
    assert [pass_time(manual, 1) for _ in range(3)] == [1, 1, 2]
    assert runs == [[Decimal(0), Decimal("0.5"), Decimal(1), [1, 2]]]


def test_a_replay_returns_the_recorded_results_whatever_it_is_given(manual):
    def body(job):
        first = job.gather("none", [job_of(fail)] * (job.attempt - 1))
        assert first == []
        return job.gather("some", [job_of(lambda _: 7)] * (job.attempt == 1))

    assert manual.result(start(manual, body)) == [7]


def test_children_nest_and_keep_their_own_options(manual):
    limit = Limit("l", concurrent=1)
    leaf = job_of(lambda job: job.attempt > 1 or fail(), retry=Retry(2, delay=0), limit=limit)
    middle = job_of(gathering(leaf, leaf), key="k", serial=True, limit=limit)
    assert manual.result(start(manual, gathering(middle, middle), limit=limit)) == [[True] * 2] * 2


def test_a_bad_child_stores_none_of_them(manual):
    job_id = start(manual, gathering(job_of(id), job_of(id, priority=-101)))
    assert "priority must be" in error_of(manual, job_id)
    assert (len(manual.list_jobs()), manual.store.steps(job_id)) == (1, [])


@pytest.mark.parametrize("retried", ["parent", "middle", "leaf"])
def test_a_failed_child_fails_those_above_it_and_retrying_any_goes_on(manual, failures, retried):
    mended, sibling = [], job_of(lambda _: "sibling", run_after=10)
    parent = start(manual, gathering(job_of(gathering(job_of(flaky(mended)), sibling))))
    [middle] = children_of(manual, parent)
    leaf, _ = children_of(manual, middle)

    assert f"its child {leaf} (tests.workflows.bodies._run) failed" in error_of(manual, middle)
    assert "out of luck" in error_of(manual, middle)
    assert f"its child {middle}" in error_of(manual, parent)
    assert failures.heard == [(leaf, RuntimeError), (middle, JobFailed), (parent, JobFailed)]
    assert pass_time(manual, 10) == 1
    assert manual.get(parent).state == "failed"

    mended.append("mended")
    assert manual.retry({"parent": parent, "middle": middle, "leaf": leaf}[retried])
    assert [job.state for job in manual.list_jobs()] == ["waiting"] * 3
    assert manual.result(parent) == [["mended", "sibling"]]


def test_a_retry_that_fails_again_fails_the_parent_again(manual):
    parent = start(manual, gathering(job_of(fail), job_of(fail)))
    first, second = children_of(manual, parent)
    assert manual.retry(first)
    assert manual.get(parent).state == "failed"
    assert (manual.retry_all(queue="default"), manual.run_due()) == (2, 2)
    assert [manual.get(each).attempt for each in (parent, first, second)] == [1, 2, 2]
    assert len(manual.get(parent).errors) == 2


@pytest.mark.parametrize("fate", ["was cancelled", "has expired", "failed", "its result"])
def test_a_child_that_is_gone_fails_the_parent_whose_retry_makes_it_again(manual, fate):
    calls, mended = [], []

    def child(_):
        return "mended" if mended else print if fate == "its result" else fail()

    other = job_of(lambda _: calls.append("other"))
    parent = start(manual, gathering(other, job_of(child, run_after=5, expire_after=5, key="k")))
    [lost] = children_of(manual, parent)
    if fate == "was cancelled":
        assert manual.cancel(lost)
    pass_time(manual, 10 if fate == "has expired" else 5)
    manual.purge(key="k")
    assert manual.get(lost) is None
    assert lost in error_of(manual, parent)
    assert fate in error_of(manual, parent)

    mended.append(True)
    assert manual.retry(parent)
    assert (manual.run_due(), pass_time(manual, 5)) == (1, 2)
    assert (manual.result(parent), calls) == ([None, "mended"], ["other"])


def test_a_child_that_was_deleted_by_hand_is_not_a_success(manual):
    parent = start(manual, gathering(job_of(lambda _: "ran", run_after=5)))
    assert manual.store.change([Edit(*manual.store.get(children_of(manual, parent)), None)])
    assert (manual.run_due(), pass_time(manual, 5)) == (1, 2)
    assert manual.result(parent) == ["ran"]


def test_return_exceptions_returns_each_error_on_every_run(manual):
    seen = []
    nested = job_of(gathering(job_of(fail), job_of(fail, run_after=HOUR)))
    late = job_of(id, run_after=1, expire_after=1)
    jobs = [job_of(lambda _: 1), job_of(fail), job_of(id, run_after=HOUR, key="k"), late, nested]

    def body(job):
        seen.append(job.gather("all", jobs, return_exceptions=True))
        job.sleep("replay", 1)

    parent = start(manual, body)
    assert (manual.cancel_all(key="k"), pass_time(manual, 5)) == (1, 1)
    assert [job.id for job in manual.list_jobs()] == [parent]
    pass_time(manual, 1)
    for results in seen:
        assert list(map(type, results)) == [int, JobFailed, JobCancelled, JobExpired, JobFailed]
        assert "RuntimeError: out of luck" in results[1].error
    assert len(seen) == 2


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("return_exceptions", [False, True])
def test_those_above_a_job_with_missing_code_fail_once_and_go_on_after_a_deploy(
    url, failures, monkeypatch, return_exceptions, nested
):
    def revive_all():
        manual.advance(1)
        jobs = manual.store.find(Filter(states=(State.UNLOADABLE,)), 10).jobs
        assert manual.changer.change(jobs, lambda job: revive(job, None, job.run_at), None)
        manual.run_due()

    child = SchedulerJob(func_name=f"{__name__}.deployed")
    child = job_of(gathering(child)) if nested else child
    context = Context()
    context.redact = None
    with ManualScheduler(url, context=context, listeners=[failures]) as manual:
        parent = start(manual, gathering(child, return_exceptions=return_exceptions))
        revive_all()
        assert "deployed" in error_of(manual, parent)
        assert (len(failures.heard), len(manual.get(parent).errors)) == (2 + nested, 1)
        monkeypatch.setitem(globals(), "deployed", mended_job)
        revive_all()
        assert manual.result(parent) == [["mended"] if nested else "mended"]


def test_a_failed_parent_names_the_child_that_still_holds_it_up(manual, failures):
    mended = []
    parent = start(manual, gathering(job_of(flaky(mended)), job_of(id, run_after=5)))
    first, second = children_of(manual, parent)
    mended.append(True)
    assert (manual.cancel(second), manual.retry(first), manual.run_due()) == (True, True, 1)
    assert f"{second} (tests.workflows.bodies._run) was cancelled" in error_of(manual, parent)
    assert [job_id for job_id, _ in failures.heard] == [first, parent]


def test_a_child_is_not_made_again_from_a_list_that_has_changed(manual):
    jobs = [SchedulerJob.call(price, number).options(run_after=number) for number in (0, 1)]
    parent = start(manual, lambda job: job.gather("all", jobs))
    assert (manual.cancel(*children_of(manual, parent)), manual.run_due()) == (True, 0)
    jobs.reverse()
    assert (manual.retry(parent), manual.run_due()) == (True, 1)
    assert "build the list from the results of steps" in error_of(manual, parent)


def test_results_are_read_after_a_deploy_has_renamed_their_function(manual, monkeypatch):
    def body(job):
        labels = job.gather("all", [SchedulerJob.call(functions[-1], 7)])
        job.sleep("deploy", 1)
        return labels == [Label(7)]

    functions = [make_label]
    parent = start(manual, body)
    monkeypatch.delitem(globals(), "make_label")
    functions.append(print_label)
    pass_time(manual, 1)
    assert manual.result(parent) is True


@pytest.mark.parametrize("with_failure", [False, True])
def test_cancelling_a_parent_cancels_all_below_it(manual, with_failure):
    leaves = [job_of(lambda job: job.receive("x")), job_of(id, run_after=HOUR)]
    parent = start(manual, gathering(job_of(gathering(*leaves, *[job_of(fail)] * with_failure))))

    assert (manual.cancel(parent), manual.list_jobs()) == (True, [])
    assert [record.outcome for record in manual.history()] == ["cancelled"] * (4 - with_failure)


def test_a_cancelled_parent_stays_until_its_running_child_has_stopped(manual):
    seen = []

    def child(job):
        parent = manual.get(job.id).parent
        seen.extend([manual.cancel(parent), job.should_stop, manual.get(parent).cancelled])

    parent = start(manual, gathering(job_of(child)))
    assert (seen, manual.list_jobs()) == ([True] * 3, [])
    assert manual.history(id=parent)[0].outcome == "cancelled"


def test_purging_a_failed_parent_removes_its_children(manual):
    start(manual, gathering(job_of(fail), job_of(id, run_after=HOUR)), key="k")
    assert (manual.purge(key="k"), manual.list_jobs()) == (1, [])


def test_a_sweep_ends_a_gather_whose_last_look_was_lost(manual, monkeypatch):
    with monkeypatch.context() as crash:
        crash.setattr(manual._manual.releaser, "note_changed", lambda jobs: None)
        parents = [start(manual, gathering(job_of(body, run_after=1))) for body in (str, fail)]
        assert pass_time(manual, 1) == 2
    assert [manual.get(each).state for each in parents] == ["waiting", "waiting"]
    manual.run_due()
    assert [job and job.state for job in map(manual.get, parents)] == [None, "failed"]


def test_a_failed_serial_parent_gives_up_its_turn_and_waits_for_it_again(manual):
    mended = []
    first = start(manual, gathering(job_of(flaky(mended))), key="k", serial=True)
    second = start(manual, lambda job: job.sleep("x", 5), key="k", serial=True)
    mended.append("mended")

    assert (manual.retry(first), manual.run_due(), manual.get(first).blocked) == (True, 1, True)
    assert pass_time(manual, 5) == 2
    assert (manual.get(second), manual.result(first)) == (None, ["mended"])


def test_a_parent_that_waits_for_its_turn_fails_with_its_child(manual):
    first = start(manual, gathering(job_of(fail)), key="k", serial=True)
    start(manual, lambda job: job.sleep("x", 5), key="k", serial=True)
    assert (manual.retry(first), manual.run_due(), manual.get(first).state) == (True, 1, "failed")


def test_a_child_is_not_replaced_and_makes_no_other_job_skip(manual):
    parent = start(manual, gathering(job_of(lambda _: "child", key="k", run_after=1)))
    for if_waiting in ("skip", "replace"):
        assert manual.result(start(manual, lambda _: 1, key="k", if_waiting=if_waiting)) == 1
    pass_time(manual, 1)
    assert manual.result(parent) == ["child"]


class Context:
    def __init__(self):
        self.restored = []

    def save(self):
        return {"user": "ada", "token": "s3cret"}

    def restore(self, saved):
        self.restored.append(saved)
        return contextlib.nullcontext()

    def redact(self, saved):
        return {"user": saved["user"]}


def test_children_get_the_context_and_a_failed_parent_keeps_no_secret(url):
    with ManualScheduler(url, context=(context := Context())) as manual:
        parent = start(manual, gathering(job_of(fail)))
        assert context.restored == [context.save()] * 2
        assert manual.store.get([parent], whole=True)[0].context == '{"user":"ada"}'


def descend(job):
    return job.gather("down", [job_of(descend, keep=None)])


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    ("jobs", "error"),
    [
        (lambda: job_of(id), "gather takes a list of SchedulerJob"),
        (lambda: [id], "expected a SchedulerJob"),
        (lambda: [job_of(id, key="x", if_waiting="skip")], "a child cannot have if_waiting"),
        (lambda: [job_of(gathering(job_of(id, key="k", serial=True)))], "would wait for ever"),
        (lambda: iter(int, 1), "at most 250,000 children"),
        (lambda: [job_of(descend)], "nest at most 5 deep"),
    ],
)
def test_a_gather_that_cannot_work_is_refused(manual, monkeypatch, jobs, error):
    monkeypatch.setattr(children, "MAX_NESTING", 5)
    job_id = start(manual, lambda job: job.gather("all", jobs()), key="k", serial=True)
    assert manual.get(job_id).state == "failed"
    assert any(error in job.error for job in manual.list_jobs())


@pytest.mark.stores("etcd")
def test_children_that_do_not_fit_one_write_fail_the_parent(manual, failures):
    job_id = start(manual, gathering(*[job_of(id)] * 20_000))
    assert "the step 'all' cannot be stored" in error_of(manual, job_id)
    assert "max_request_bytes" in error_of(manual, job_id)
    assert (len(manual.list_jobs()), len(failures.heard)) == (1, 1)
