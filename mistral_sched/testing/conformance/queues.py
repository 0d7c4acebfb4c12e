"""`priority` and `queue`."""

import pytest

from mistral_sched.testing.waiting import wait_until

from . import jobs
from .controls import controlled, default_only, noting
from .harness import HOUR, begin, finish, run, started

PRIORITIES = [0, 5, 100, 0, 5]
IN_ORDER = [2, 1, 4, 0, 3]


@default_only
def test_the_highest_priority_starts_first_and_then_the_oldest(make, journal):
    scheduler = started(make(in_memory_workers=1))
    begin(scheduler)
    scheduler.schedule(noting("not due", after=HOUR, priority=100))
    stored = scheduler.schedule_many(noting(n, priority=p) for n, p in enumerate(PRIORITIES))
    journal.gate.set()
    finish(scheduler, *stored)
    assert journal.values[1:] == IN_ORDER


@default_only
def test_priority_orders_the_jobs_that_waited_for_an_engine(make, client, journal):
    stored = client.schedule_many(noting(n, priority=p) for n, p in enumerate(PRIORITIES))
    finish(started(make(in_memory_workers=1)), *stored)
    assert journal.values == IN_ORDER


@default_only
def test_a_queue_is_left_to_the_engines_that_serve_it(make, journal):
    usual = started(make(fixed_delay=0.02, pickup_job_after=0))
    mail = usual.schedule(noting("mail", queue="mail"))
    with pytest.raises(TimeoutError):
        usual.wait(mail.id, 0.3)
    assert (mail.queue, usual.get(mail.id).owner) == ("mail", None)

    mailer = started(make(queues=["mail"]))
    finish(mailer, mail)
    usual.stop(graceful=True)
    plain = mailer.schedule(noting("plain"))
    run(mailer, noting("more mail", queue="mail"))
    assert mailer.get(plain.id).state == "waiting"


@default_only
def test_each_queue_has_workers_of_its_own(make, journal):
    scheduler = started(make(queues={"default": 1, "slow": 2}))
    slow = scheduler.schedule_many([controlled(jobs.hold, queue="slow")] * 3)
    wait_until(lambda: len(journal.values) == 2)
    run(scheduler, noting("plain"))
    assert journal.values[2:] == ["plain"]
    journal.gate.set()
    finish(scheduler, *slow)
