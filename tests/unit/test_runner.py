"""Interleavings that real threads reach too rarely."""

import pytest

from mistral_sched import SchedulerJob
from tests.support.manual import ManualClock, ManualEngine


@pytest.mark.stores("sqlite")
def test_a_job_that_comes_back_waits_for_its_lost_attempt_to_end(url):
    """A trip through the legacy table resets the attempt, so the two would share a token."""
    clock = ManualClock()
    engine = ManualEngine(url, clock)
    job = engine.scheduler.schedule(SchedulerJob(func_name="time.time"))
    clock.sleep(31)
    ManualEngine(url, clock, scheduler_type="legacy").crash()  # it takes the expired job over
    engine.stay_alive()
    engine.find_work()
    assert engine.scheduler.get(job.id).state == "waiting"

    for _ in range(3):
        clock.sleep(1)
        engine.turn()
    assert engine.scheduler.get(job.id) is None
