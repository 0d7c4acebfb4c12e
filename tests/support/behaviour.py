"""Imported with `*` by the behavioural tests: what a user can rely on in any SQL store.

They run in one process, under both schedulers. `-m behaviour` selects them all.
"""

import pytest

from mistral_sched.testing.conformance.controls import manual
from mistral_sched.testing.conformance.harness import client, journal, make, scheduler
from tests.support.databases import host_engine, reused_url, scheduler_type, url

pytestmark = pytest.mark.behaviour

__all__ = [
    "client",
    "host_engine",
    "journal",
    "make",
    "manual",
    "pytestmark",
    "reused_url",
    "scheduler",
    "scheduler_type",
    "url",
]
