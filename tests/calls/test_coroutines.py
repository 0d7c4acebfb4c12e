"""A coroutine job's loop may have served another job, and nothing of that job is left on it."""

import asyncio
import os
import signal
import socket
import threading

import pytest

from mistral_sched.calls import coroutines


async def its_loop():
    await asyncio.sleep(0.001)
    return asyncio.get_running_loop()


async def numbers():
    yield 1
    yield 2


def test_a_loop_with_nothing_left_on_it_is_used_again():
    assert coroutines.run(its_loop()) is coroutines.run(its_loop())


@pytest.mark.parametrize(
    "what", ["task", "timer", "reader", "generator", "thread", "handler", "debug"]
)
def test_a_loop_with_anything_left_on_it_is_closed(what):
    ours, theirs = socket.socketpair()

    async def leave():
        loop, left = asyncio.get_running_loop(), None
        if what == "task":
            left = asyncio.create_task(asyncio.Event().wait())
        elif what == "timer":
            loop.call_later(60, print)
        elif what == "reader":
            loop.add_reader(ours, print)
        elif what == "generator":
            await anext(left := numbers())
        elif what == "thread":
            await asyncio.to_thread(int)
        elif what == "debug":
            loop.set_debug(True)
        else:
            loop.set_exception_handler(print)
        await asyncio.sleep(0)
        return loop, left

    with ours, theirs:
        loop, left = coroutines.run(leave())

    assert loop.is_closed()
    assert what != "task" or left.cancelled()
    assert what != "generator" or left.ag_frame is None


def test_a_busy_job_still_hears_its_sockets_and_other_threads():
    ours, theirs = socket.socketpair()

    async def spin():
        loop, heard = asyncio.get_running_loop(), set()
        threading.Thread(target=loop.call_soon_threadsafe, args=(heard.add, "thread")).start()
        loop.add_reader(ours, heard.add, "socket")
        theirs.send(b"x")
        while len(heard) < 2:
            await asyncio.sleep(0)
        return heard

    with ours, theirs:
        assert coroutines.run(spin()) == {"thread", "socket"}


def test_a_busy_job_hears_its_signals():
    async def spin():
        loop, heard = asyncio.get_running_loop(), []
        loop.add_signal_handler(signal.SIGUSR2, heard.append, "signal")
        signal.raise_signal(signal.SIGUSR2)
        for _ in range(10):
            await asyncio.sleep(0)
        return heard

    assert coroutines.run(spin()) == ["signal"]


def test_an_idle_loop_refuses_a_thread_that_was_left_behind():
    with pytest.raises(RuntimeError, match="closed"):
        coroutines.run(its_loop()).call_soon_threadsafe(print)


def test_the_policy_knows_the_loop_and_a_hosts_own_policy_makes_it():
    class Loop(asyncio.SelectorEventLoop):
        pass

    class Policy(asyncio.DefaultEventLoopPolicy):
        def new_event_loop(self):
            return Loop()

    async def by_policy():
        assert asyncio.get_event_loop_policy().get_event_loop() is await its_loop()
        return await its_loop()

    coroutines.run(by_policy())
    asyncio.set_event_loop_policy(Policy())
    try:
        assert type(coroutines.run(by_policy())) is Loop
    finally:
        asyncio.set_event_loop_policy(None)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_does_not_share_its_parents_loop():
    kept = coroutines.run(its_loop())
    if (child := os.fork()) == 0:
        os._exit(coroutines.run(its_loop()) is kept)

    assert os.waitpid(child, 0)[1] == 0
    assert coroutines.run(its_loop()) is kept
