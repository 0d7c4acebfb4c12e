import pytest

from mistral_sched.testing import ManualScheduler
from tests.workflows import bodies


@pytest.fixture(autouse=True)
def no_bodies_left():
    yield
    bodies.BODIES.clear()


@pytest.fixture
def failures():
    return bodies.Failures()


@pytest.fixture
def manual(url, failures):
    """After the test, no job that has gone may have left a step."""
    with ManualScheduler(url, now=bodies.START, listeners=[failures]) as scheduler:
        yield scheduler
        assert bodies.jobs_with_steps(scheduler) <= {j.id for j in scheduler.list_jobs(limit=9999)}
