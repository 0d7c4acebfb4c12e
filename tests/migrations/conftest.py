import pytest

from mistral_sched.stores.sql import migrate
from mistral_sched.stores.sql.migration import retries


@pytest.fixture
def old_url(empty_url):
    """The URL of a fresh database with the first schema."""
    migrate.upgrade(empty_url, to="0001")
    return empty_url


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "PAUSE", 0.05)
