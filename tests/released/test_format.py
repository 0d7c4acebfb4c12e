"""What each release stored still opens, whole."""

import hashlib
import json
from pathlib import Path

import pytest

from mistral_sched.stores.sql import migrate, schema
from tests.released import stored
from tests.support.manual import ManualClock, ManualEngine

HERE = Path(__file__).parent
MIGRATIONS = {"0001_initial.py": "fe52940934b8d1b2"}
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
    stored.calls.clear()
    clock = ManualClock()
    clock.sleep(86400)
    engine = ManualEngine(url, clock, queues="default,mail", listeners=[stored.Tagging()])
    scheduler = engine.scheduler
    (unique,) = scheduler.list_jobs(key="unique")
    assert scheduler.schedule(stored.job("twin", key="unique", if_waiting="skip")).id == unique.id
    assert scheduler.has_scheduled_jobs(key="\N{SNOWMAN}")

    for _ in range(10):
        clock.sleep(3)
        engine.turn()

    names = ["retried", "running", "plain", "urgent", "first", "second", "unique", "tagged"]
    names += ["often", "nightly", *["legacy"] * on_sql]
    rich = [("rich", {1}), ("long", "x" * 600), ("headers", {"tag": "kept"})]
    assert sorted(stored.calls, key=str) == sorted([*zip(names), *rich], key=str)
    assert stored.calls.index(("first",)) < stored.calls.index(("second",))
    left = {job.key: (job.state, job.failures) for job in scheduler.list_jobs()}
    assert left == {"failed": ("failed", 1), "retried": ("failed", 2)}
    assert [schedule.name for schedule in scheduler.list_recurring()] == ["nightly", "often"]
    engine.stop()
