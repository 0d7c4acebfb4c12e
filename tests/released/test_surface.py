from pathlib import Path

import pytest

from mistral_sched import Scheduler, SchedulerJob
from tests.released.surface import surface

HERE = Path(__file__).parent


def lines(path):
    return set(path.read_text().splitlines())


@pytest.mark.parametrize("path", sorted(HERE.glob("surface*.txt")), ids=lambda path: path.stem)
def test_nothing_public_has_gone_or_changed(path):
    assert sorted(lines(path) - surface()) == []


def test_nothing_has_become_public_unnoticed():
    recorded = lines(HERE / "surface.txt")
    assert sorted(surface() - recorded) == [], "surface.py says how to record it"


def test_a_method_can_be_called_through_the_exported_class(manual_scheduler):
    stored = Scheduler.schedule(manual_scheduler, SchedulerJob(func_name="time.time"))

    assert Scheduler.list_jobs(manual_scheduler) == [manual_scheduler.get(stored.id)]
