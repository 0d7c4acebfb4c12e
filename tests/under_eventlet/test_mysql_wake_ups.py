"""MySQL's wake-ups let other green threads run."""

import contextlib

import eventlet
import pytest

from mistral_sched import StoreUnavailable
from mistral_sched.config.settings import load_settings
from mistral_sched.stores import open_store
from mistral_sched.stores.sessions import Hint
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.eventlet, pytest.mark.stores("mysql")]


def test_neither_a_listener_nor_a_sender_blocks_the_hub(url):
    with (
        contextlib.closing(open_store(url, load_settings())) as store,
        contextlib.closing(store.notifier.listen()) as listener,
    ):
        listener.receive()
        receiving = eventlet.spawn(wait_until, listener.receive)
        store.notifier.send(Hint.JOBS)
        assert receiving.wait() == {Hint.JOBS}
        wait_until(lambda: listener.receive() and not listener._receipts)

        waiting = eventlet.spawn(pytest.raises, StoreUnavailable, listener.receive)
        eventlet.sleep(0)
        listener.interrupt()
        waiting.wait()
