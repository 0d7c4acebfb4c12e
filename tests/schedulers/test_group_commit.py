import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mistral_sched import InvalidJob, StoreUnavailable
from mistral_sched.group_commit import GroupCommit
from tests.support.waiting import wait_until


def gather(jobs, write):
    """Have `jobs` arrive while an earlier write is under way. Return each caller's error."""
    entered, go = threading.Event(), threading.Event()

    def held_write(batch):
        if batch == ["first"]:
            entered.set()
            go.wait()
        else:
            write(sorted(batch))

    group = GroupCommit()
    with ThreadPoolExecutor(len(jobs) + 1) as pool:
        pool.submit(group.write, "first", held_write)
        entered.wait()
        futures = [pool.submit(group.write, job, held_write) for job in jobs]
        wait_until(lambda: group._gathering and len(group._gathering.items) == len(jobs))
        go.set()
    return [type(future.exception()) if future.exception() else None for future in futures]


def test_waiting_callers_share_one_write():
    writes = []
    assert gather(["a", "b", "c"], writes.append) == [None] * 3
    assert writes == [["a", "b", "c"]]


def test_one_callers_bad_job_does_not_fail_the_others():
    stored = []

    def write(batch):
        if "bad" in batch:
            raise InvalidJob
        stored.extend(batch)

    assert gather(["a", "bad", "c"], write) == [None, InvalidJob, None]
    assert sorted(stored) == ["a", "c"]


@pytest.mark.parametrize("error", [StoreUnavailable, RuntimeError])
def test_no_caller_takes_a_failed_write_for_success(error):
    def write(batch):
        raise error

    assert None not in gather(["a", "b", "c"], write)
