"""What each release stored still opens, whole."""

import hashlib
import json
from pathlib import Path

import pytest

from mistral_sched.stores.sql import migrate, schema
from tests.released import stored, stored_0002

HERE = Path(__file__).parent
MIGRATIONS = {"0001_initial.py": "fe52940934b8d1b2", "0002_admission.py": "00e01a56b3879785"}
"""A migration that has been released is never edited."""


def test_the_migrations_are_as_they_were_released():
    scripts = (HERE.parent.parent / "migrations" / "versions").glob("[0-9]*.py")
    digests = {path.name: hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in scripts}
    assert digests.items() >= MIGRATIONS.items()


def test_the_current_format_has_a_record():
    assert (HERE / f"format-{schema.REVISION}.json").exists(), "stored.py says how to make one"


@pytest.mark.any_store
@pytest.mark.parametrize("path", sorted(HERE.glob("format-*.json")), ids=lambda path: path.stem)
def test_every_job_of_a_recorded_store_runs(empty_url, path):
    url, on_sql = empty_url, not empty_url.startswith("etcd")
    if on_sql:
        migrate.upgrade(url, to=path.stem.removeprefix("format-"))
    stored.restore(url, json.loads(path.read_text()))
    if on_sql:
        migrate.upgrade(url)
    if path.stem >= "format-0002":
        stored_0002.assert_all_holds(url)
    stored.assert_every_job_runs(url)
