"""A job that cannot be loaded, or that raises, harms only itself."""

import sys

import pytest

from mistral_sched import create_scheduler
from mistral_sched.stores.sql import schema
from tests.support import jobs
from tests.support.waiting import wait_until


class UnprintableError(Exception):
    def __str__(self):
        raise SystemExit("not even this")

    __repr__ = __str__


def its_own_cause():
    error = ValueError("circular")
    error.__cause__ = error
    return error


# How to make each error, and what its record must hold.
ODD_ERRORS = {
    "exit": (lambda: SystemExit(3), "SystemExit: 3"),
    "interrupt": (KeyboardInterrupt, "KeyboardInterrupt"),
    "generator exit": (GeneratorExit, "GeneratorExit"),
    "stop iteration": (StopIteration, "StopIteration"),
    "unprintable": (UnprintableError, "UnprintableError"),
    "circular": (its_own_cause, "circular"),
    "nul": (lambda: ValueError("a\0b"), r"a\x00b"),
    "surrogate": (lambda: ValueError("a\udc80b"), r"a\udc80b"),
    "astral": (lambda: ValueError("\N{FIRE}"), "\N{FIRE}"),
    "placeholders": (lambda: ValueError("100%s :id ? '\\"), "100%s :id ? '\\"),
    "huge": (lambda: ValueError("\N{FIRE}" * 5_000_000 + "the end"), "the end"),
}

# What to write over each row, and what its record must hold.
DAMAGE = {
    "missing module": ({"func_name": "no_such_module.run"}, "no_such_module.run"),
    "missing function": ({"func_name": "tests.support.jobs.absent"}, "absent"),
    "empty name": ({"func_name": ""}, "dotted path"),
    "cut arguments": ({"arguments": '{"name": "cu'}, "arguments field is not JSON"),
    "list of arguments": ({"arguments": "[1]"}, "not a JSON object"),
    "stray serializer": ({"serializers": '{"absent": 1}'}, "serializer"),
}


def raise_oddly(**reporting):
    with jobs.reported(**reporting):
        raise ODD_ERRORS[reporting["name"]][0]()


def with_modules_from(connection, directory, **options):
    sys.path.append(directory)
    return create_scheduler(connection, **options)


def assert_failed_with_reasons(cluster, cases):
    failed = {job.key: job.error for job in cluster.client.list_jobs("failed")}
    assert failed.keys() == cases.keys()
    for name, (_, reason) in cases.items():
        assert reason in failed[name]
        assert len(failed[name]) < 20_000


def test_broken_rows_stay_visible_and_the_good_ones_behind_them_run(cluster, journal, sql):
    for name, (values, _) in DAMAGE.items():
        stored = cluster.client.schedule(cluster.job(name))
        sql.execute(schema.jobs.update().where(schema.jobs.c.id == stored.id).values(values))
    good = cluster.client.schedule_many(cluster.job(f"good-{n}") for n in range(10))

    cluster.start(batch_size=4)
    cluster.drain()

    assert journal.counts("start") == {job.key: 1 for job in good}
    assert_failed_with_reasons(cluster, DAMAGE)


@pytest.mark.stores("postgresql")
def test_newer_engine_runs_the_job_whose_function_an_older_one_lacks(cluster, journal, tmp_path):
    (tmp_path / "next_release.py").write_text("from tests.support.jobs import work\n")
    older = cluster.start()
    stored = older.schedule(cluster.job("new", "next_release.work"))
    [failed] = wait_until(lambda: cluster.client.list_jobs("failed"))
    assert "next_release.work" in failed.error

    newer = cluster.start(factory=with_modules_from, directory=str(tmp_path))
    wait_until(lambda: cluster.client.get(stored.id) is None)

    assert journal.runs("new") == [(newer.pid, 1)]


def test_odd_errors_are_recorded_and_spare_their_batch_and_worker(cluster, journal):
    pairs = [(cluster.job(name, raise_oddly), cluster.job(f"after {name}")) for name in ODD_ERRORS]

    cluster.start(in_memory_workers=1).schedule_many(job for pair in pairs for job in pair)
    cluster.drain()

    assert_failed_with_reasons(cluster, ODD_ERRORS)
    assert journal.counts("start") == {job.key: 1 for pair in pairs for job in pair}
    assert len({event.thread for event in journal.events("start")}) == 1
