"""Each engine tries once each job that others could not load."""

import pytest

from mistral_sched import Limit, Listener, Retry, SchedulerJob
from tests.support.manual import ManualClock, ManualEngine

pytestmark = pytest.mark.any_store

POLL = 1
ran = []


def bill(user: int, plan: str) -> None:
    ran.append(user)


def bill_of_old(user: int) -> None:
    ran.append(user)


def decline() -> None:
    raise ValueError("declined")


class Tries(Listener):
    count = 0

    def around(self, attempt):
        self.count += 1
        return super().around(attempt)


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def start(url, clock):
    engines = []
    ran.clear()

    def start(*, able=True, **options):
        tries, modules = Tries(), __name__ if able else "nothing"
        options = {"fixed_delay": POLL, "batch_size": 4, "allowed_modules": modules, **options}
        engines.append(ManualEngine(url, clock, listeners=[tries], **options))
        engines[-1].tries = tries
        return engines[-1]

    yield start
    for engine in engines:
        engine.stop()


def poll(*engines, times=1):
    for _ in range(times):
        engines[0].clock.sleep(POLL)
        for engine in engines:
            while engine.turn():
                pass


def missing(**controls):
    return SchedulerJob(func_name=f"{__name__}.deployed_later", **controls)


@pytest.mark.parametrize(
    "controls",
    [{}, {"key": "k", "serial": True}, {"limit": Limit("l", concurrent=2)}],
    ids=["plain", "serial", "limited"],
)
def test_stale_jobs_hold_up_no_other_job_of_their_function(start, monkeypatch, controls):
    new = start()
    poll(new)
    with monkeypatch.context() as before_the_deploy:
        before_the_deploy.setattr(bill_of_old, "__name__", "bill")
        before_the_deploy.setattr(bill_of_old, "__qualname__", "bill")
        before_the_deploy.setitem(globals(), "bill", bill_of_old)
        new.scheduler.schedule_many([SchedulerJob.call(bill, 0)] * 9)
    poll(new)
    old = start(able=False)
    fresh = [SchedulerJob.call(bill, n, "gold").options(**controls) for n in range(1, 6)]
    client = start(queues="other")
    client.scheduler.schedule_many(fresh)
    poll(old, times=8)
    assert len(new.scheduler.list_jobs("failed")) == 14

    poll(new, times=8)

    assert sorted(ran) == [1, 2, 3, 4, 5]
    assert len(new.scheduler.list_jobs("failed")) == 9


def test_engines_that_cannot_load_jobs_try_each_once(start):
    first, second = start(), start()
    first.scheduler.schedule_many([missing()] * 9)

    poll(first, second, times=6)

    assert (first.tries.count, second.tries.count) == (9, 9)
    [error] = {job.error for job in first.scheduler.list_jobs("failed")}
    assert error.endswith("has no attribute 'deployed_later'")


def test_a_job_that_another_engine_was_trying_is_not_missed(start):
    client, first = start(queues="other"), start(able=False)
    client.scheduler.schedule(SchedulerJob.call(bill, 1, "gold"))
    poll(first)
    second = start(able=False)
    second.find_work()
    able = start()
    poll(able)
    assert ran == []

    poll(second, able)

    assert ran == [1]


def test_restarts_do_not_put_off_a_purge(start, clock):
    first = start()
    stored = first.scheduler.schedule(missing())
    poll(first)
    failed_at = first.scheduler.get(stored.id).failed_at
    clock.sleep(100)

    second = start()
    second.find_work()
    revived = second.scheduler.get(stored.id)
    assert (revived.failed_at, revived.error, second.scheduler.purge()) == (None, None, 0)
    poll(second)

    assert (second.tries.count, second.scheduler.get(stored.id).failed_at) == (1, failed_at)
    assert second.scheduler.purge(older_than=100) == 1


@pytest.mark.parametrize("retries", [0, 1])
def test_a_revived_job_that_raises_has_failed_anew(start, clock, monkeypatch, retries):
    first = start()
    stored = first.scheduler.schedule(missing(retry=Retry(2, delay=50) if retries else None))
    poll(first)
    clock.sleep(100)
    monkeypatch.setitem(globals(), "deployed_later", decline)

    poll(start())

    assert "declined" in first.scheduler.get(stored.id).error
    assert first.scheduler.purge(older_than=50) == 0


@pytest.mark.parametrize("controls", [{"if_waiting": "skip"}, {"if_waiting": "replace"}, {}])
def test_a_schedule_whose_tick_failed_on_one_engine_ticks_on_another(start, monkeypatch, controls):
    def no_such_zone(name):
        raise ValueError(f"no zone {name}")

    first = start()
    job = SchedulerJob.call(bill, 1, "gold").options(key="k", serial=True, **controls)
    first.scheduler.add_recurring("n", job, every=10)
    with monkeypatch.context() as host:
        host.setattr("mistral_sched.rules.schedules.load_zone", no_such_zone)
        poll(first, times=12)
    assert first.scheduler.list_recurring()[0].error == "no zone UTC"

    poll(start(), times=12)

    assert (ran, first.scheduler.list_recurring()[0].error) == ([1, 1], None)


def test_a_schedules_runs_wait_for_a_peer_that_may_have_their_code(start):
    old, new = start(able=False, fixed_delay=10), start(fixed_delay=10)
    new.turn()
    client = start(queues="other").scheduler
    client.add_recurring("n", SchedulerJob.call(bill, 1, "gold"), every=2 * POLL)
    for _ in range(9):
        poll(old)
        new.stay_alive()
    assert len(old.scheduler.list_jobs("failed")) == 4
    old.stop()

    poll(new)

    assert len(ran) >= 4


def test_runs_that_no_engine_can_load_do_not_pile_up(start):
    first, second = start(), start()
    first.scheduler.add_recurring("n", missing(), every=2 * POLL)

    poll(first, second, times=16)

    assert len(first.scheduler.list_jobs()) <= 2


def test_a_revived_job_does_not_replace_a_newer_one(start):
    first = start()
    first.scheduler.schedule(missing(key="k", if_waiting="replace"))
    poll(first)
    newer = SchedulerJob.call(bill, 1, "gold").options(key="k", if_waiting="replace", run_after=5)
    first.scheduler.schedule(newer)

    poll(start(), first, times=6)

    assert ran == [1]


@pytest.mark.parametrize("controls", [{"serial": True}, {"if_waiting": "skip"}], ids=str)
def test_a_job_with_a_key_goes_to_the_engine_that_revived_it(start, controls):
    old, client = start(able=False), start(queues="other").scheduler
    client.schedule(SchedulerJob.call(bill, 1, "gold").options(key="k", **controls))
    poll(old, times=2)
    new = start()
    new.stay_alive()

    new.find_work()
    new.release()  # with no heartbeat, since the old engine's may come first
    new.find_work()
    poll(old)

    assert (new.run_job(), ran, old.tries.count) == (True, [1], 1)
