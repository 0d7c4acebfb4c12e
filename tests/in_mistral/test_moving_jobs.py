"""Jobs that Mistral's own schedulers wrote, and jobs that they must be able to read."""

import time
from datetime import timedelta, timezone

import pytest
from mistral import context
from mistral.db.v2 import api as db_api
from mistral.scheduler.default_scheduler import DefaultScheduler
from mistral.services.legacy_scheduler import LegacyScheduler
from mistral_lib.utils import utc_now_sec

from mistral_sched import JobFailed, SchedulerJob, cli, create_scheduler
from tests.in_mistral import jobs
from tests.in_mistral.jobs import job
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgresql", "mysql")

HOUR = 3600
THEIRS = {"default": DefaultScheduler, "legacy": LegacyScheduler}
each_of_theirs = pytest.mark.parametrize("theirs", THEIRS)


@pytest.fixture
def hand_back(conf, capsys):
    def hand_back(theirs):
        arguments = ["mistral", "hand-back", "--to", theirs]
        status = cli.main([*arguments, "--connection", conf.database.connection])
        return status, "".join(capsys.readouterr())

    return hand_back


@each_of_theirs
def test_two_engines_take_over_each_job_once(conf, load, theirs):
    old = THEIRS[theirs](conf.scheduler)
    context.set_ctx(context.MistralContext(user_id="ada"))
    old.schedule(job(jobs.note_caller, after=1))
    old.schedule(job(jobs.note, after=HOUR, key="later", value="later"))
    for number in range(30):
        old.schedule(job(jobs.note, after=1, value=number))

    engines = [load(batch_size=4, heartbeat_interval=0.2) for _ in range(2)]
    for engine in engines:
        engine.start()
    wait_until(lambda: len(jobs.seen) >= 31 and len(engines[0].scheduler.list_jobs()) == 1)
    wait_until(lambda: not db_api.get_scheduled_jobs() and not db_api.get_delayed_calls())

    assert sorted(jobs.seen, key=str) == sorted([("ada", None), *range(30)], key=str)
    [later] = engines[0].scheduler.list_jobs(key="later")
    assert later.run_at.timestamp() == pytest.approx(time.time() + HOUR, abs=120)


def test_what_a_live_mistral_engine_may_be_running_is_left_to_it(load):
    now, long_ago = utc_now_sec(), utc_now_sec() - timedelta(hours=2)
    for name, due, captured in [
        ("about to start", now, None),
        ("running", long_ago, now),
        ("never started", long_ago, None),
        ("crashed", long_ago, long_ago),
    ]:
        stored = DefaultScheduler._persist_job(job(jobs.note, key=name, value=name))
        db_api.update_scheduled_job(stored.id, {"execute_at": due, "captured_at": captured})

    load(engine_timeout=HOUR, captured_job_timeout=HOUR, heartbeat_interval=0.2).start()
    wait_until(lambda: len(jobs.seen) == 2)
    assert sorted(jobs.seen) == ["crashed", "never started"]
    assert sorted(row.key for row in db_api.get_scheduled_jobs()) == ["about to start", "running"]


@each_of_theirs
def test_mistral_runs_what_is_handed_back(conf, load, hand_back, theirs):
    plug_in = load(pickup_job_after=1)
    context.set_ctx(context.MistralContext(user_id="ada"))
    plug_in.schedule(job(jobs.note_caller))
    plug_in.schedule(job(jobs.note, after=HOUR, key="later", value="é😀"))
    [later] = plug_in.scheduler.list_jobs(key="later")
    outsider = create_scheduler(conf.database.connection, conf=conf)  # saves no context
    outsider.schedule(SchedulerJob(func_name=jobs.note, func_args={"value": "plain"}))
    outsider.stop()

    status, output = hand_back(theirs)
    assert (status, output.split(" to ")[0]) == (0, "Handed 3 jobs")
    assert hand_back(theirs)[1].startswith("Handed 0 jobs")

    old = THEIRS[theirs](conf.scheduler)
    poll = old._process_store_jobs if theirs == "default" else old._process_delayed_calls
    wait_until(lambda: poll() or len(jobs.seen) == 2)
    assert sorted(jobs.seen, key=str) == [("ada", None), "plain"]
    [row] = db_api.get_scheduled_jobs() if theirs == "default" else db_api.get_delayed_calls()
    due = (row.execute_at if theirs == "default" else row.execution_time).replace(
        tzinfo=timezone.utc
    )
    assert (row.id, row.key) == (later.id, "later")
    assert later.run_at <= due < later.run_at + timedelta(seconds=1)


@each_of_theirs
def test_what_cannot_be_handed_back_is_kept_and_reported(load, hand_back, theirs):
    plug_in = load()
    plug_in.start()
    ours = plug_in.scheduler
    failed = ours.schedule(SchedulerJob(func_name=jobs.note))
    with pytest.raises(JobFailed):
        ours.wait(failed.id, 30)
    too_long = ours.schedule(SchedulerJob(HOUR, func_name=f"module.{'f' * 80}"))
    urgent = ours.schedule(SchedulerJob(HOUR, func_name=jobs.note, priority=1))
    plug_in.schedule(job(jobs.note, after=HOUR, value=1))

    status, output = hand_back(theirs)
    assert (status, len(ours.list_jobs())) == (1, 4)
    assert "stop them first" in output

    plug_in.stop(graceful=True)
    status, output = hand_back(theirs)
    assert status == 1
    assert "Handed 1 job to" in output
    assert "Kept 1 job that had failed" in output
    assert "kept 2 jobs that Mistral's table cannot hold" in output
    states = [ours.get(kept.id).state for kept in (failed, too_long, urgent)]
    assert states == ["failed", "waiting", "waiting"]
