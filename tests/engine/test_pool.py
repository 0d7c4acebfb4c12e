"""However the pool saves on wake-ups, no job waits while a thread could run it."""

import threading

import pytest

from mistral_sched.engine.pool import ThreadPool
from tests.support.waiting import wait_until


@pytest.mark.parametrize("instant", [False, True])
def test_slow_jobs_amid_a_stream_get_a_thread_each(instant):
    together, done = threading.Barrier(4, timeout=30), []
    pool = ThreadPool(4, lambda job: done.append(job()))
    pool.instant = instant
    pool.start()
    for round in range(1, 4):
        for number in range(400):
            pool.submit([together.wait if number % 100 == 50 else int])
        wait_until(lambda round=round: len(done) == 400 * round)
    pool.stop()
    wait_until(lambda: pool._threads == 0)
