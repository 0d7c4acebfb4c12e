"""`receive` and `signal`."""

import contextlib
from dataclasses import dataclass
from datetime import date, timedelta

import pytest

from mistral_sched import InvalidJob, Retry
from mistral_sched.engine.journal import Journal
from tests.workflows.bodies import HOUR, START, error_of, fail, job_of, pass_time, start

pytestmark = pytest.mark.any_store


@dataclass
class Verdict:
    approved: bool
    on: date


YES = Verdict(True, date(2030, 1, 2))


def review(job):
    try:
        return job.receive("review", timeout=HOUR)
    except TimeoutError:
        return "timed out"


@pytest.mark.parametrize("timeout", [None, HOUR])
@pytest.mark.parametrize(
    ("sent", "kind", "received"),
    [
        (YES, Verdict, YES),
        ([YES], list[Verdict], [YES]),
        ({"approved": True, "on": "2030-01-02"}, Verdict, YES),
        (None, Verdict | None, None),
        ((1, b"x"), object, (1, b"x")),
    ],
)
def test_a_signal_wakes_the_job_with_its_value(manual, timeout, sent, kind, received):
    seen = []
    job_id = start(manual, lambda job: seen.append(job.receive("x", kind, timeout=timeout)))
    assert (manual.get(job_id).waits_for, manual.reschedule(job_id, 0)) == ("signal", False)
    assert (manual.signal("other", id=job_id), manual.run_due()) == (1, 0)
    assert (manual.signal("x", sent, id=job_id), manual.run_due()) == (1, 1)
    assert seen == [received]


def test_a_signal_for_no_job_stores_nothing(manual):
    assert manual.signal("review", key="k") == manual.signal("review", id="absent") == 0
    job_id = start(manual, review, key="k")
    assert manual.get(job_id).waits_for == "signal"


def test_an_early_signal_is_kept_for_each_job_with_the_key_and_moves_none(manual):
    jobs = manual.schedule_many([job_of(review, key="k", run_after=10)] * 2)
    assert (manual.signal("review", "first", key="k"), manual.run_due()) == (2, 0)
    assert manual.signal("review", "second", key="k") == 0
    assert pass_time(manual, 10) == 2
    assert [manual.result(job.id) for job in jobs] == ["first", "first"]


def test_a_signal_that_comes_during_a_step_is_received_with_no_wait(manual):
    def body(job):
        job.step("ask", manual.signal, "review", "quick", id=job.id)
        return review(job), job.attempt

    assert manual.result(start(manual, body)) == ["quick", 1]


@pytest.mark.parametrize("timeout", [None, HOUR])
def test_a_signal_between_the_look_and_the_wait_is_not_missed(manual, timeout):
    def body(job):
        try:
            return job.receive("x", timeout=timeout)
        finally:
            manual.signal("x", "just in time", id=job.id)

    assert manual.result(start(manual, body)) == "just in time"


def test_a_signal_between_the_look_and_the_timeout_is_not_missed(manual, monkeypatch):
    record = Journal.record

    def after_a_signal(journal, step, **options):
        manual.signal("review", "just in time", id=step.job_id)
        return record(journal, step, **options)

    job_id = start(manual, review)
    monkeypatch.setattr(Journal, "record", after_a_signal)
    pass_time(manual, HOUR)
    assert manual.result(job_id) == "just in time"


def test_a_timeout_is_recorded_and_a_later_signal_is_not_taken(manual):
    def body(job):
        verdict = review(job)
        job.sleep("later", 1)
        return verdict

    job_id = start(manual, body)
    assert (pass_time(manual, HOUR - 1), pass_time(manual, 1)) == (0, 1)
    assert manual.signal("review", "late", id=job_id) == 0
    pass_time(manual, 1)
    assert manual.result(job_id) == "timed out"


def test_a_signal_past_the_deadline_is_not_taken_though_the_job_has_yet_to_run(manual):
    job_id = start(manual, review)
    manual.advance(HOUR + 1)
    assert (manual.signal("review", "late", id=job_id), manual.result(job_id)) == (0, "timed out")


@pytest.mark.parametrize("as_time", [False, True])
def test_a_timeout_may_lie_in_the_past_when_the_job_is_run_again(manual, as_time):
    def body(job):
        left = timedelta(seconds=10 if job.attempt == 1 else -10)
        with contextlib.suppress(TimeoutError):
            return job.receive("x", timeout=START + left if as_time else left)
        return "timed out"

    signalled, other = start(manual, body), start(manual, body)
    assert manual.signal("x", "in time", id=signalled) == 1
    pass_time(manual, 20)
    assert (manual.result(signalled), manual.result(other)) == ("in time", "timed out")


def test_an_object_that_comes_with_no_kind_asks_for_one(manual):
    job_id = start(manual, lambda job: job.receive("x"))
    assert (manual.signal("x", YES, id=job_id), manual.run_due()) == (1, 1)
    assert "Give receive its class" in error_of(manual, job_id)


def test_the_deadline_is_stored_once(manual):
    def body(job):
        with contextlib.suppress(TimeoutError):
            try:
                job.receive("x", timeout=10)
            finally:
                manual.signal("other", id=job.id)  # which makes it look again
                manual.advance(3)

    job_id = start(manual, body)
    assert (manual.get(job_id).attempt, pass_time(manual, 4)) == (2, 1)
    assert manual.get(job_id) is None


def test_a_signal_does_not_cut_short_a_sleep_or_the_wait_for_a_retry(manual):
    def fail_after_a_timeout(job):
        if job.attempt == 2:
            fail()
        review(job)

    retrying = start(manual, fail_after_a_timeout, retry=Retry(2, delay=HOUR))
    pass_time(manual, HOUR)
    sleeping = start(manual, lambda job: job.sleep("review", HOUR))
    assert [manual.signal("review", id=each) for each in (retrying, sleeping)] == [1, 1]
    assert manual.run_due() == 0


def test_a_signal_that_does_not_fit_fails_the_job_and_can_be_sent_again(manual):
    job_id = start(manual, lambda job: job.receive("x", Verdict).approved)
    assert (manual.signal("x", "yes", id=job_id), manual.run_due()) == (1, 1)
    assert "the signal 'x' does not fit" in error_of(manual, job_id)
    assert (manual.signal("x", YES, id=job_id), manual.retry(job_id)) == (1, True)
    assert manual.result(job_id) is True


def test_a_received_signal_is_not_replaced_while_its_job_is_failed(manual):
    job_id = start(manual, lambda job: fail(review(job)))
    assert (manual.signal("review", 1, id=job_id), manual.run_due()) == (1, 1)
    assert manual.signal("review", 2, id=job_id) == 0


def test_a_signal_to_a_plain_job_goes_with_it(manual):
    assert manual.result(start(manual, lambda job: manual.signal("x", id=job.id))) == 1


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    ("args", "to", "error"),
    [
        (["x"], {}, "give either id or key"),
        (["x"], {"id": "a", "key": "k"}, "give either id or key"),
        ([""], {"key": "k"}, "1 to 200 characters"),
        (["x", print], {"key": "k"}, "the signal's value cannot be written"),
        (["x", "x" * 2**24], {"key": "k"}, "the signal's value is larger"),
    ],
)
def test_a_wrong_signal_is_refused(manual, args, to, error):
    with pytest.raises(InvalidJob, match=error):
        manual.signal(*args, **to)
