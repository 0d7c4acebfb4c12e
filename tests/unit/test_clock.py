import pytest

from mistral_sched.clock import RemoteClock
from tests.support.manual import ManualClock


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
