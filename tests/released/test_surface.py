from pathlib import Path

from mistral_sched import Scheduler, SchedulerJob
from tests.released.surface import surface

RECORDED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())


def test_nothing_public_has_gone_or_changed():
    assert sorted(RECORDED - surface()) == []


def test_nothing_has_become_public_unnoticed():
    assert sorted(surface() - RECORDED) == [], "surface.py says how to record it"


def test_a_method_can_be_called_through_the_exported_class(manual_scheduler):
    stored = Scheduler.schedule(manual_scheduler, SchedulerJob(func_name="time.time"))

    assert Scheduler.list_jobs(manual_scheduler) == [manual_scheduler.get(stored.id)]
