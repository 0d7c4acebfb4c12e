"""The fixture, which pytest finds by itself."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from mistral_sched.testing.manual import ManualScheduler


@pytest.fixture
def manual_scheduler() -> Iterator[ManualScheduler]:
    """A mistral_sched.testing.ManualScheduler on a database of its own."""
    with ManualScheduler() as scheduler:
        yield scheduler
