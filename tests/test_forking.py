"""The host forks after `start()`, as a pre-forking web server does."""

import faulthandler
import multiprocessing

import pytest

from mistral_sched import current_job
from tests.support.engines import NO_RESCUE, PATIENCE
from tests.support.jobs import reported


def in_children(scheduler, function, arguments):
    """Call `function(scheduler, argument)` in forked children, all at once. Return how they did."""
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=_bounded, args=(function, scheduler, a)) for a in arguments]
    for child in children:
        child.start()
    for child in children:
        child.join()
    return {child.pid: child.exitcode for child in children}


def _bounded(function, *args):
    faulthandler.dump_traceback_later(PATIENCE // 2, exit=True)  # says where a child hangs
    function(*args)


def schedule_and_read_back(scheduler, jobs):
    """On a shared connection, the children would get each other's replies."""
    for job in jobs:
        assert scheduler.get(scheduler.schedule(job).id).key == job.key
    scheduler.stop()


def be_an_engine(scheduler, job):
    with scheduler:
        scheduler.wait(scheduler.schedule(job).id)


def report_owner(**reporting):
    job = current_job()
    with reported(**reporting) as journal:
        journal.record("owner", reporting["name"], owner=job.scheduler.get(job.id).owner)


@pytest.mark.any_store
def test_forked_children_schedule_safely_and_leave_the_parent_unharmed(cluster, journal):
    parent = cluster.start(**NO_RESCUE)
    cluster.hold(parent, "parent's", obedient=True)
    batches = [[cluster.job(f"job-{c}-{n}", gate="children") for n in range(10)] for c in range(3)]

    statuses = parent.call(in_children, schedule_and_read_back, batches)
    journal.open_gate("children")
    journal.open_gate("parent's")
    cluster.drain()

    assert list(statuses.values()) == [0, 0, 0]
    names = ["parent's", *(job.key for batch in batches for job in batch)]
    assert [journal.runs(name) for name in names] == [[(parent.pid, 1)]] * len(names)
    assert "WARNING" not in parent.log()


@pytest.mark.stores("sqlite", "postgresql")
def test_forked_child_that_starts_is_an_engine_with_its_own_identity(cluster, journal):
    parent = cluster.start(**NO_RESCUE)
    cluster.hold(parent, "parent's", func=report_owner, obedient=True)

    [(pid, status)] = parent.call(
        in_children, be_an_engine, [cluster.job("child's", report_owner)]
    ).items()
    journal.open_gate("parent's")
    cluster.drain()

    assert status == 0
    assert journal.runs("child's") == [(pid, 1)]
    assert journal.runs("parent's") == [(parent.pid, 1)]
    assert len({event.owner for event in journal.events("owner")}) == 2
