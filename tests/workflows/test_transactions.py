"""`complete_step`, and signals, children and cancels in a caller's transaction."""

import asyncio
import contextlib

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from mistral_sched import CaptureLost, Retry, current_job
from mistral_sched.records import Edit
from tests.support.waiting import wait_until
from tests.workflows.bodies import HOUR, error_of, fail, job_of, pass_time, start

ASYNC_DRIVERS = {"sqlite": "aiosqlite", "postgresql": "asyncpg", "mysql": "aiomysql"}
EFFECT = sa.text("INSERT INTO effects VALUES (1)")


def effects(host):
    with host.connect() as connection:
        return connection.scalar(sa.text("SELECT count(*) FROM effects"))


def charge(host, then=lambda: None, first=lambda: None):
    first()
    with host.begin() as session:
        session.execute(EFFECT)
        current_job().complete_step(session, ("charged", 1))
    then()
    return "ignored"


def test_a_completed_step_returns_its_result_and_is_not_repeated(manual, host):
    def body(job):
        assert job.step("é😀", charge, host, then=fail) == ("charged", 1)

    job_id = start(manual, body, retry=Retry(2, delay=0))
    assert (manual.history(id=job_id)[0].attempt, effects(host)) == (2, 1)


def test_a_step_that_raised_after_its_commit_is_not_repeated_within_the_run(manual, host):
    def body(job):
        with contextlib.suppress(RuntimeError):
            job.step("x", charge, host, then=fail)
        return job.step("x", charge, host), job.step("y", charge, host)

    assert (manual.result(start(manual, body)), effects(host)) == ([["charged", 1]] * 2, 2)


def test_a_step_cannot_be_completed_twice(manual, host):
    job_id = start(manual, lambda job: job.step("x", charge, host, then=lambda: charge(host)))
    assert "complete already" in error_of(manual, job_id)
    assert effects(host) == 1


def test_a_step_cannot_be_completed_twice_in_one_transaction(manual, host):
    def work():
        with host.begin() as session:
            current_job().complete_step(session)
            current_job().complete_step(session)

    assert "complete already" in error_of(manual, start(manual, lambda job: job.step("x", work)))


@pytest.mark.parametrize("end", ["rollback", "in_transaction"])
def test_a_step_that_does_not_commit_is_not_recorded(manual, host, end):
    def work():
        session.execute(EFFECT)
        current_job().complete_step(session)
        getattr(session, end)()

    with host.connect() as session:
        job_id = start(manual, lambda job: job.step("x", work))
    assert "returned without a commit" in error_of(manual, job_id)
    assert (effects(host), manual.store.steps(job_id)) == (0, [])


def test_an_attempt_that_has_lost_its_job_cannot_complete_a_step(manual, host):
    def steal():
        [job] = manual.store.get([current_job().id])
        later = {"captured_at": None, "token": job.token + 1, "run_at": job.run_at + 1}
        assert manual.store.change([Edit(job, later)])

    def body(job):
        with pytest.raises(CaptureLost):
            job.step("x", charge, host, first=steal)
        seen.append("refused")

    seen = []
    job_id = start(manual, body)
    assert (seen, effects(host), manual.store.steps(job_id)) == (["refused"], 0, [])


@pytest.mark.parametrize("then", [int, fail])
def test_a_committed_step_is_not_in_doubt_once_an_heir_has_finished_the_job(manual, host, then):
    def finish_elsewhere():
        [job] = manual.store.get([current_job().id])
        assert manual.store.change([Edit(job, None)])
        then()

    def body(job):
        with contextlib.suppress(RuntimeError):
            job.step("x", charge, host, then=finish_elsewhere)
        job.step("x", seen.append, "ran again")

    def watched(job):
        try:
            body(job)
        except Exception as error:
            seen.append(error)

    seen = []
    start(manual, watched)
    assert (seen, effects(host)) == ([], 1)


@pytest.mark.parametrize("completes_step", [True, False])
def test_a_last_step_may_complete_its_job(manual, host, completes_step):
    def last():
        with host.begin() as session:
            if completes_step:
                current_job().complete_step(session, "completed")
            current_job().complete(session, "the job's")
        return "returned"

    seen = []
    job_id = start(manual, lambda job: seen.append(job.step("last", last)))
    assert seen == ["completed" if completes_step else "returned"]
    assert manual.result(job_id) == "the job's"


def test_a_coroutine_completes_a_step_on_an_async_session(manual, host):
    async def work():
        backend = host.url.get_backend_name()
        url = host.url.set(drivername=f"{backend}+{ASYNC_DRIVERS[backend]}", query={})
        engine = create_async_engine(url)
        async with engine.begin() as session:
            await session.execute(EFFECT)
            await current_job().acomplete_step(session, 7)
        await engine.dispose()
        await asyncio.sleep(0)

    async def body(job):
        return await job.astep("x", work)

    assert (manual.result(start(manual, body)), effects(host)) == (7, 1)


def test_a_child_that_completes_itself_gives_that_result_though_it_was_signalled(manual, host):
    def child(job):
        job.step("x", int)
        manual.signal("unheard", id=job.id)
        with host.begin() as session:
            job.complete(session, "committed")
        return "ignored"

    def plain_child(job):
        manual.signal("unheard", id=job.id)
        with host.begin() as session:
            job.complete(session, "too")

    parent = start(manual, lambda job: job.gather("all", [job_of(child), job_of(plain_child)]))
    assert manual.result(parent) == ["committed", "too"]


def test_a_signal_stands_or_falls_with_its_transaction(manual, host):
    job_id = start(manual, lambda job: job.receive("x"), key="k")
    with host.connect() as session:
        assert manual.signal("x", "undone", key="k", session=session) == 1
        session.rollback()
        assert manual.run_due() == 0
        sent = [manual.signal("x", value, key="k", session=session) for value in ("one", "two")]
        session.commit()
    assert (sent, manual.result(job_id)) == ([1, 0], "one")


def test_a_job_can_be_signalled_in_the_transaction_that_schedules_it(manual, host):
    with host.begin() as session:
        job = manual.schedule(job_of(lambda job: job.receive("x"), key="k"), session=session)
        assert manual.signal("x", "early", key="k", session=session) == 1
    assert manual.result(job.id) == "early"


def test_a_parent_is_cancelled_with_a_transaction_and_its_children_after_it(manual, host):
    parent = start(manual, lambda job: job.gather("all", [job_of(id, run_after=HOUR)]))
    with host.connect() as session:
        assert manual.cancel(parent, session=session)
        session.rollback()
        assert (manual.run_due(), len(manual.list_jobs())) == (0, 2)
        assert manual.cancel(parent, session=session)
        session.commit()
    wait_until(lambda: not manual.list_jobs())


@pytest.mark.stores("postgresql", "mysql")
def test_a_signal_that_a_timeout_overtakes_is_not_counted(manual, host, monkeypatch):
    def body(job):
        with contextlib.suppress(TimeoutError):
            job.receive("x", timeout=1)
        job.sleep("stay", HOUR)

    def after_the_timeout(*args, **options):
        monkeypatch.undo()
        pass_time(manual, 1)
        return manual.store.change(*args, **options)

    job_id = start(manual, body, key="k")
    monkeypatch.setattr(manual.store, "change", after_the_timeout)
    with host.begin() as session:
        assert manual.signal("x", key="k", session=session) == 0
    assert manual.store.steps(job_id, "signal") == []
