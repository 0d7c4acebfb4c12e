"""`--without-fencing` really breaks an engine."""

import pytest

from chaos import process
from mistral_sched import CaptureLost, SchedulerJob, current_job
from mistral_sched.engine.current import CurrentJob
from tests.support.manual import ManualEngine
from tests.support.servers import connect

endings = []


def complete_after_losing_the_job(url):
    with connect(url) as connection:
        connection.exec_driver_sql("UPDATE scheduled_jobs SET token = token + 1")
    with connect(url) as connection:
        try:
            current_job().complete(connection)
        except CaptureLost:
            endings.append("refused")
        else:
            endings.append("accepted")


@pytest.mark.stores("postgresql")
@pytest.mark.parametrize("fenced", [True, False])
def test_only_a_fenced_engine_refuses_a_stale_attempt(url, clock, monkeypatch, fenced):
    monkeypatch.setattr(CurrentJob, "_remove_in", CurrentJob._remove_in)  # to be restored
    if not fenced:
        process._remove_fencing()
    engine = ManualEngine(url, clock)
    job = SchedulerJob(func_name=complete_after_losing_the_job, func_args={"url": url})
    engine.scheduler.schedule(job)
    engine.find_work()

    assert engine.run_job()

    assert endings.pop() == ("refused" if fenced else "accepted")
    engine.crash()
