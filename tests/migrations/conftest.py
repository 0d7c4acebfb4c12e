import pytest

from mistral_sched.migrations import locks
from mistral_sched.stores.sql import migrate


@pytest.fixture
def old_url(empty_url):
    """The URL of a fresh database with the first schema."""
    migrate.upgrade(empty_url, to="0001")
    return empty_url


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(locks, "PAUSE", 0.05)
