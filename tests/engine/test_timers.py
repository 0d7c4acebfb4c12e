import math

from hypothesis import given
from hypothesis import strategies as st

from mistral_sched.engine.timers import TimerQueue
from mistral_sched.records import Timer


@given(st.integers(1, 8), st.lists(st.none() | st.integers(0, 20), max_size=60), st.data())
def test_the_nearest_job_always_fires_next_whatever_was_left_in_the_store(capacity, steps, data):
    queue, store = TimerQueue(capacity), set()

    def add(run_at):
        timer = Timer(run_at, f"{len(steps)}-{next(ids):03}")
        store.add(timer)
        queue.add([timer, timer])

    def read(after, limit):
        snapshot = sorted(timer for timer in store if timer > after)[:limit]
        for run_at in data.draw(st.lists(st.integers(0, 20), max_size=2)):
            add(run_at)  # commits during the read
        return snapshot

    ids = iter(range(1000))
    for run_at in steps:
        if run_at is not None:
            add(run_at)
        else:
            while queue.refill_at < 100:
                queue.refill(read, 100)
            fired = queue.pop_due(math.inf, 1)
            assert fired == sorted(store)[:1]
            store.difference_update(fired)
        assert len(queue) <= capacity


def test_only_due_timers_fire():
    queue = TimerQueue(10)
    queue.add([Timer(2, "b"), Timer(1, "a"), Timer(3, "c")])
    assert [timer.id for timer in queue.pop_due(2, 10)] == ["a", "b"]
    assert queue.next_at == 3
