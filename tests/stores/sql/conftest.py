"""A SQL store with no scheduler around it."""

import contextlib

import pytest

from mistral_sched.config.settings import load_settings
from mistral_sched.stores import open_store


@pytest.fixture
def store(url, clock):
    with contextlib.closing(open_store(url, load_settings(), clock)) as store:
        store.check()
        store.purge(1)  # so that each pool has its connection
        yield store
