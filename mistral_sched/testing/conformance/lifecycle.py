"""Starting, stopping, and never starting."""

from concurrent.futures import ThreadPoolExecutor

from mistral_sched import current_job
from mistral_sched.testing.waiting import wait_until

from . import jobs
from .harness import HOUR, begin, call, finish, ids, note, run, started


def test_a_client_runs_nothing_and_an_engine_runs_its_jobs(client, make, journal):
    journal.action = lambda: jobs.note(current_job().scheduler)
    before = client.schedule(call(jobs.act))
    client.stop()
    assert client.get(before.id).state == "waiting"

    engine = started(make())
    finish(client, before, client.schedule(call(jobs.act)))
    assert journal.values == [engine, engine]


def test_start_and_stop_are_idempotent_and_a_restart_resumes(scheduler, journal):
    for turn in range(2):
        scheduler.start()
        scheduler.start()
        run(scheduler, note(["started", turn]))
        scheduler.stop()
        scheduler.stop(graceful=True)
        job = scheduler.schedule(note(["stopped", turn]))
        assert scheduler.get(job.id).state == "waiting"
        finish(started(scheduler), job)

    assert journal.values == [[state, n] for n in range(2) for state in ("started", "stopped")]


def test_a_graceful_stop_finishes_running_jobs_and_hands_over_the_rest(make, journal):
    scheduler = started(make(in_memory_workers=1))
    running = begin(scheduler, jobs.hold_until_told)
    queued = scheduler.schedule(note("queued"))
    with ThreadPoolExecutor(1) as thread:
        stopping = thread.submit(scheduler.stop, graceful=True)
        finish(started(make()), queued)
        assert not stopping.done()
        assert scheduler.get(running.id).state == "running"
        journal.gate.set()
        stopping.result(jobs.PATIENCE)

    assert scheduler.list_jobs() == []
    assert journal.values == [running.id, "queued", "finished"]


def test_a_job_that_is_told_to_stop_runs_again(scheduler, journal):
    job = begin(scheduler, jobs.hold_until_told)
    later = scheduler.schedule(note(after=HOUR))
    scheduler.stop()
    wait_until(lambda: scheduler.get(job.id).state == "waiting", message="the job's release")

    journal.gate.set()
    finish(started(scheduler), job)
    assert journal.values == [job.id, "told to stop", job.id, "finished"]
    assert ids(scheduler.list_jobs()) == [later.id]


def test_a_job_that_outlasts_the_timeout_keeps_its_capture_and_runs_once(scheduler, make, journal):
    job = begin(scheduler)
    scheduler.stop(graceful=True, timeout=0.05)
    peer = started(make())
    run(peer, note("peer"))
    run(started(scheduler), note("restarted"))
    assert peer.get(job.id).state == "running"

    journal.gate.set()
    finish(peer, job)
    assert journal.values == [job.id, "peer", "restarted"]


def test_jobs_beyond_the_workers_stay_waiting_and_so_open_to_peers(make, journal):
    workers = 20
    scheduler = started(make(in_memory_workers=workers))
    stored = scheduler.schedule_many(call(jobs.hold) for _ in range(workers + 3))
    wait_until(lambda: len(journal.values) >= workers)
    assert len(scheduler.list_jobs(state="waiting")) == 3
    assert len(journal.values) == workers

    journal.gate.set()
    finish(scheduler, *stored)
    assert sorted(journal.values) == sorted(ids(stored))
