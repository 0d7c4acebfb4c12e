"""What format 0002 added, in a queue of its own. See stored.py."""

from datetime import date

from mistral_sched import Limit, RetryAfter, SchedulerJob, current_job
from tests.released.stored import job
from tests.support.manual import ManualClock, ManualEngine


def postpone(day: date) -> date:
    current_job().progress(50)
    if current_job().attempt == 1:
        renewer = current_job().scheduler._engine.captures
        renewer.hurry()
        renewer.run_once()
        raise RetryAfter(10)
    return day


def fill(url):
    engine = ManualEngine(url, ManualClock(), node_name="recorded", queues="new")
    scheduler, new = engine.scheduler, {"queue": "new", "keep": 10 * 86400}
    done = SchedulerJob(0, None, "json.loads", {"s": "[7]"}, key="done", **new)
    scheduler.add_recurring("paused", done, every=3000)
    scheduler.run_recurring("paused")
    scheduler.pause_recurring("paused")
    scheduler.schedule(SchedulerJob.call(postpone, date(2030, 1, 2)).options(key="typed", **new))
    limit = Limit("acme", concurrent=1, rate=1, per=10 * 86400)
    scheduler.schedule_many(job(name, 0, key=name, limit=limit, **new) for name in ("in", "over"))
    for _ in range(3):
        engine.turn()
    scheduler.pause_queue("new")
    engine.stop()


def assert_all_holds(url):
    clock = ManualClock()
    clock.sleep(86400)
    engine = ManualEngine(url, clock, queues="new")
    scheduler = engine.scheduler
    schedule = scheduler.list_recurring()[-1]
    assert (schedule.name, schedule.paused, schedule.last_run.result) == ("paused", True, [7])
    assert scheduler.history(recurring="paused")[0].result == [7]
    (typed,) = scheduler.list_jobs(key="typed")
    assert typed.progress == 50

    for runs_when_resumed in (False, True):
        for _ in range(5):
            clock.sleep(20)
            engine.turn()
        assert (scheduler.get(typed.id) is None) == runs_when_resumed
        scheduler.resume_queue("new")
    assert scheduler.result(typed.id) == date(2030, 1, 2)
    assert scheduler.cancel_all(queue="new") == len(scheduler.history(key="over")) == 1
    scheduler.remove_recurring("paused")
    engine.stop()
