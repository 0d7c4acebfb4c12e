"""A fast stream is batched, and a slow one or a chain is not delayed."""

from mistral_sched.pacing import Pacer
from tests.support.manual import ManualClock

PAUSE = 0.005


def pauses(batches, gap, gathered):
    """How many of so many batches are followed by a pause, if a pause gathers so many items."""
    clock = ManualClock()
    pacer, paused, count = Pacer(PAUSE, clock.monotonic), False, 0
    for _ in range(batches):
        clock.sleep(PAUSE if paused else gap)
        paused = pacer.should_pause(gathered if paused else 1)
        count += paused
    return count


def test_a_fast_stream_is_batched():
    assert pauses(1000, gap=0.001, gathered=5) > 990


def test_a_slow_stream_never_waits():
    assert pauses(1000, gap=0.02, gathered=5) == 0


def test_a_chain_seldom_waits():
    assert 0 < pauses(1000, gap=0.001, gathered=1) < 10
