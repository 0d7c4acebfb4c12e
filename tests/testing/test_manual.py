"""The test kit, through the fixture that pytest finds by itself."""

import asyncio
import threading
from datetime import datetime, timedelta

import pytest
import sqlalchemy as sa

from mistral_sched import ConfigError, JobFailed, SchedulerError, SchedulerJob, current_job
from mistral_sched.testing import ManualScheduler

seen = []


@pytest.fixture(autouse=True)
def _forget():
    seen.clear()


def note():
    seen.append(threading.current_thread())


async def note_later():
    await asyncio.sleep(0)
    seen.append(current_job().id)


def count_down(number):
    if number:
        current_job().scheduler.schedule(
            SchedulerJob(0, None, count_down, {"number": number - 1}, queue=f"q{number}")
        )


def reenter():
    with pytest.raises(SchedulerError, match="while a job is running"):
        current_job().scheduler.run_due()
    note()


def test_advance_moves_the_clock_and_run_due_runs_in_this_thread(manual_scheduler):
    began = manual_scheduler.now
    manual_scheduler.start()
    manual_scheduler.schedule(SchedulerJob(timedelta(days=30), func_name=note))
    assert manual_scheduler.run_due() == 0
    manual_scheduler.advance(timedelta(days=30))
    assert (seen, manual_scheduler.now - began) == ([], timedelta(days=30))
    assert manual_scheduler.run_due() == 1
    assert seen == [threading.current_thread()]


def test_jobs_of_jobs_run_in_any_queue_up_to_a_limit(manual_scheduler):
    job = SchedulerJob(0, None, count_down, {"number": 3})
    manual_scheduler.schedule(job)
    assert manual_scheduler.run_due(limit=4) == 4
    manual_scheduler.schedule(job)
    with pytest.raises(SchedulerError, match="still due after 3 runs"):
        manual_scheduler.run_due(limit=3)


def test_wait_answers_at_once(manual_scheduler):
    later, broken = manual_scheduler.schedule_many(
        [SchedulerJob(60, func_name=note), SchedulerJob(func_name=count_down)]
    )
    with pytest.raises(JobFailed, match="TypeError"):
        manual_scheduler.wait(broken.id)
    with pytest.raises(TimeoutError):
        manual_scheduler.wait(later.id)


def test_an_async_job_runs_from_a_plain_test_and_from_an_async_one(manual_scheduler):
    def run():
        job = manual_scheduler.schedule(SchedulerJob(func_name=note_later))
        manual_scheduler.wait(job.id)
        return job.id

    async def run_in_a_loop():
        return run()

    assert [run(), asyncio.run(run_in_a_loop())] == seen


def test_a_job_cannot_run_jobs_and_is_unharmed_by_trying(manual_scheduler):
    manual_scheduler.schedule(SchedulerJob(func_name=reenter))
    assert manual_scheduler.run_due() == len(seen) == 1
    assert manual_scheduler.list_jobs() == []


def test_jobs_join_the_transactions_of_a_database_that_it_is_given(tmp_path):
    database = sa.create_engine(f"sqlite:///{tmp_path / 'app.db'}")
    with ManualScheduler(database) as scheduler, database.connect() as connection:
        for end in (connection.rollback, connection.commit):
            job = SchedulerJob(func_name=note, key="k", serial=True)
            scheduler.schedule(job, session=connection)
            end()
        assert scheduler.run_due() == 1
    database.dispose()


def test_time_has_a_zone_and_never_runs_backwards(manual_scheduler):
    with pytest.raises(ConfigError, match="time zone"):
        ManualScheduler(now=datetime.fromisoformat("2030-01-01"))
    with pytest.raises(SchedulerError, match="seconds"):
        manual_scheduler.advance(-1)


@pytest.mark.any_store
@pytest.mark.parametrize("priority", [0, 5])
def test_jobs_that_are_due_together_run_in_order_wherever_the_store_put_them(url, priority):
    job = SchedulerJob(func_name=note_later, priority=priority)
    with ManualScheduler(url) as manual:
        new = manual._encode([job] * 3)
        manual.store.insert(new[::-1])  # as when PostgreSQL fills the gaps that a vacuum left
        manual.run_due()
    assert seen == [job.id for job in new]
