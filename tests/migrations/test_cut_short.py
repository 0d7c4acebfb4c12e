"""A migration that is cut short at any statement can be run again."""

import itertools

import pytest

from mistral_sched import SchemaError
from mistral_sched.stores.sql import migrate
from tests.migrations.common import (
    before_each_write,
    contents,
    downgrade,
    empty,
    execute,
    insert,
    layout,
    restore,
)
from tests.migrations.test_conversion import LOST_NODE, RUN

pytestmark = pytest.mark.timeout(600)


class Cut(Exception):
    pass


def is_cut(migration, url, after):
    writes = itertools.count()

    def cut(_):
        if next(writes) >= after:
            raise Cut

    with before_each_write(cut):
        try:
            migration(url)
        except Cut:
            return True
    return False


def state(url):
    rows = contents(url)
    for note in rows.get("scheduler_notes", ()):
        del note["version"]  # a random one
    return layout(url), rows


def assert_resumes(url, prepare, migration):
    prepare(url)
    before = state(url)
    migration(url)
    whole = state(url)
    for after in itertools.count():
        if after == 0 or url.startswith("mysql"):
            empty(url)
            prepare(url)
        if not is_cut(migration, url, after):
            break
        if url.startswith("mysql"):
            migration(url)
            assert state(url) == whole, after
        else:
            assert layout(url) == before[0], after
    assert after > 10
    assert state(url) == whole


def at_0002(url):
    restore(url, "0002")
    insert(url, "scheduled_jobs", RUN)
    insert(url, "scheduler_notes", LOST_NODE)


def test_an_upgrade_of_the_last_release(empty_url):
    assert_resumes(empty_url, at_0002, migrate.upgrade)


@pytest.mark.slow
@pytest.mark.stores("mysql")
def test_the_first_two_revisions(empty_url):
    assert_resumes(empty_url, lambda url: None, lambda url: migrate.upgrade(url, to="0002"))


@pytest.mark.slow
@pytest.mark.parametrize("to", ["0001", "0002"])
def test_a_downgrade(empty_url, to):
    def prepare(url):
        at_0002(url) if to == "0002" else restore(url, to)
        migrate.upgrade(url)

    assert_resumes(empty_url, prepare, lambda url: downgrade(url, to))


@pytest.mark.stores("mysql")
def test_one_must_be_finished_before_going_the_other_way(empty_url):
    restore(empty_url, "0002")
    assert is_cut(migrate.upgrade, empty_url, 1)
    with pytest.raises(SchemaError, match="`mistral-sched db upgrade` was cut short"):
        downgrade(empty_url)
    migrate.upgrade(empty_url)

    assert is_cut(downgrade, empty_url, 1)
    with pytest.raises(SchemaError, match="`mistral-sched db downgrade` was cut short"):
        migrate.upgrade(empty_url)
    downgrade(empty_url)

    execute(empty_url, "DROP TABLE scheduler_history")  # the first step back to 0001
    with pytest.raises(SchemaError, match="`mistral-sched db downgrade` was cut short"):
        migrate.upgrade(empty_url)
