"""has_scheduled_jobs, get, list_jobs and wait."""

import itertools

import pytest

from mistral_sched import current_job

from . import jobs
from .harness import HOUR, begin, but_for_renewals, call, finish, ids, note, run, run_to_failure

LOOKALIKE_KEYS = [
    "key",
    "Key",
    "key ",
    " key",
    "kéy",
    "ke\u0301y",
    "k_y",
    "k%",
    "",
    " ",
    "😀",
    "😁",
    "key/1",
    "'\"\\",
    "é" * 250,
    "é" * 249 + "e",
]


def test_has_scheduled_jobs_with_every_filter(scheduler, make):
    has = make().has_scheduled_jobs

    def matches():
        """The filters that are answered with True. `...` is a filter left out."""
        found = set()
        for key, processing in itertools.product([..., None, "a", "b"], [..., True, False]):
            filters = {"key": key, "processing": processing}
            answer = has(**{name: value for name, value in filters.items() if value is not ...})
            assert isinstance(answer, bool)
            if answer:
                found.add((key, processing))
        return found

    def matching(key, processing):
        return set(itertools.product([..., key], [..., processing]))

    for key in (None, "a"):
        run_to_failure(scheduler, call(jobs.fail, key=key))
    expected = set()
    assert matches() == expected

    for key, processing in [("a", False), ("b", True), (None, False), (None, True)]:
        if processing:
            begin(scheduler, key=key)
        else:
            scheduler.schedule(note(key=key, after=HOUR))
        expected |= matching(key, processing)
        assert matches() == expected


def test_keys_are_compared_exactly(client):
    present, absent = LOOKALIKE_KEYS[::2], LOOKALIKE_KEYS[1::2]
    client.schedule_many(note(key=key) for key in present)
    assert [key for key in LOOKALIKE_KEYS if client.has_scheduled_jobs(key=key)] == present

    client.schedule_many(note(key=key) for key in absent)
    for key in LOOKALIKE_KEYS:
        assert [job.key for job in client.list_jobs(key=key)] == [key]
    assert not client.has_scheduled_jobs(key=None)


def test_a_job_stops_counting_as_waiting_the_moment_it_starts(scheduler, make, journal):
    peer = make()

    def body():
        for asked in (peer, current_job().scheduler):
            jobs.note([asked.has_scheduled_jobs(key="k", processing=p) for p in (False, True)])

    journal.action = body
    for delay in (0, 0.02):
        run(scheduler, call(jobs.act, key="k", after=delay))

    assert journal.values == [[False, True]] * 4
    assert not peer.has_scheduled_jobs(key="k")


def test_get_and_list_jobs_show_each_state(scheduler):
    failed = run_to_failure(scheduler, call(jobs.fail, key="a"))
    running = scheduler.get(begin(scheduler, key="b").id)
    waiting = scheduler.get(scheduler.schedule(note(key="a", after=HOUR)).id)

    assert [
        (job.state, job.attempt, bool(job.captured_at), bool(job.failed_at), bool(job.error))
        for job in (failed, running, waiting)
    ] == [
        ("failed", 1, False, True, True),
        ("running", 1, True, False, False),
        ("waiting", 0, False, False, False),
    ]

    def listed(**filters):
        return but_for_renewals(scheduler.list_jobs(**filters))

    [running] = but_for_renewals([running])
    assert listed() == [failed, running, waiting]
    for job in (failed, running, waiting):
        assert listed(state=job.state) == [job]
    assert listed(key="a") == [failed, waiting]
    assert listed(state="waiting", key="a") == [waiting]
    assert listed(state="running", key="a") == []
    assert listed(limit=2) == [failed, running]


def test_list_jobs_gives_the_first_in_due_order(client):
    third, first, second = client.schedule_many(note(after=n * HOUR, key="k") for n in (3, 1, 2))

    assert ids(client.list_jobs()) == ids([first, second, third])
    assert ids(client.list_jobs(limit=2)) == ids([first, second])
    assert ids(client.list_jobs(key="k", limit=1)) == [first.id]


def test_an_unknown_id_is_a_job_that_is_gone(client):
    job = client.schedule(note())
    for unknown in ("", "no such job", job.id[:-1], job.id * 10, "%", "\0\ud800😀"):
        assert client.get(unknown) is None
        assert client.retry(unknown) is False
        client.wait(unknown, timeout=0)
    assert client.get(job.id).state == "waiting"


def test_wait_times_out_and_leaves_the_job_alone(scheduler, journal):
    running = begin(scheduler)
    waiting = scheduler.schedule(note(after=HOUR))
    for job, state in [(running, "running"), (waiting, "waiting")]:
        with pytest.raises(TimeoutError, match=f"{job.id} is still {state}"):
            scheduler.wait(job.id, timeout=0.02)

    journal.gate.set()
    finish(scheduler, running)
    assert ids(scheduler.list_jobs()) == [waiting.id]
