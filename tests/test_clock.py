import contextlib
import math

import pytest

from mistral_sched import SchedulerJob
from mistral_sched.clock import RemoteClock
from mistral_sched.config.settings import load_settings
from mistral_sched.stores import open_store
from mistral_sched.stores.sql.database import POOL_SIZE
from tests.support.manual import ManualClock, ManualEngine


class Server:
    def __init__(self):
        self.local = ManualClock(100)
        self.ahead = 600
        self.delays = (0.001, 0.001)
        self.reads = 0
        self.clock = RemoteClock(self.local, self.read)

    @property
    def now(self):
        return self.local.now + self.ahead

    def read(self):
        self.reads += 1
        asked_at = self.local.monotonic()
        self.local.sleep(self.delays[0])
        answer = self.now
        self.local.sleep(self.delays[1])
        self.clock.observe(answer, asked_at)


def test_the_bounds_enclose_the_servers_time_and_a_slow_reply_does_not_widen_them():
    server = Server()
    server.clock.sync(0)
    server.delays = (0.5, 0.2)
    server.clock.sync(0)
    assert server.clock.earliest() <= server.now <= server.clock.latest()
    assert server.clock.latest() - server.clock.earliest() < 0.003


@pytest.mark.parametrize("step", [-30, 30])
def test_a_stepped_server_clock_is_followed(step):
    server = Server()
    server.clock.sync(0)
    server.ahead += step
    server.clock.sync(0)
    assert server.clock.earliest() <= server.now <= server.clock.latest()


def test_the_server_is_asked_again_only_when_due_or_after_a_suspend():
    server = Server()
    server.clock.sync(10)
    server.clock.sync(10)
    assert server.reads == 1
    server.local.wall_error = server.ahead = 3600
    server.clock.sync(10)
    assert server.reads == 2
    assert server.clock.latest() >= server.now


@pytest.mark.stores("sqlite")
def test_an_engine_reads_the_clock_before_a_timer_fires_but_not_when_idle_or_often(url):
    clock = ManualClock()
    engine = ManualEngine(url, clock)
    engine.scheduler.schedule_many(SchedulerJob(n, func_name="time.time") for n in (60, 61, 70))
    began, readings = clock.now, []
    remote = RemoteClock(clock, lambda: readings.append(clock.now - began))
    remote.sync(0)  # as joining the cluster does
    readings.clear()
    engine.scheduler.store.clock.sync = remote.sync
    for second in range(80):
        clock.now = began + second
        engine.turn()
    assert (readings, engine.scheduler.list_jobs()) == ([59, 69], [])


@pytest.mark.stores("postgresql", "mysql")
def test_an_engine_reads_the_clock_while_callers_hold_all_their_connections(url):
    store = open_store(url, load_settings())
    with contextlib.closing(store), contextlib.ExitStack() as held:
        store._db.expect_engine()
        pool = store._db._pools[0]
        for _ in range(POOL_SIZE):
            held.callback(pool.release, pool.acquire(), reusable=False)
        assert store.clock.earliest() == -math.inf
        store.clock.sync(0)
        assert -math.inf < store.clock.earliest() < store.clock.latest() < math.inf
