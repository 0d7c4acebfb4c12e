"""Moving jobs to and from tables shaped like Mistral's. `tests/in_mistral/` has the real ones."""

import contextlib
import math

import pytest

from mistral_sched import SchedulerJob, create_scheduler
from mistral_sched.config.settings import load_settings
from mistral_sched.legacy.mistral import TABLES, HandBack, JobImporter
from tests.support.servers import connect


@pytest.mark.parametrize("theirs", TABLES)
def test_plain_jobs_are_handed_back_and_can_come_over_again(url, theirs):
    with connect(url) as connection:
        for table in TABLES.values():
            table.create(connection)
    options = {"legacy_table": TABLES["legacy"].name, "batch_size": 2}
    client, settings = create_scheduler(url, **options), load_settings(**options)
    plain = client.schedule_many(
        SchedulerJob(60 * n, None, "app.greet", {"n": n}, key=f"é{n}") for n in range(1, 4)
    )
    urgent = client.schedule(SchedulerJob(600, None, "app.greet", priority=1))

    with contextlib.closing(HandBack(url, settings)) as hand_back:
        assert (hand_back.move_to(theirs), hand_back.count_left()) == (3, (1, 0))
    importer = JobImporter(url, settings)
    while importer.run_once() == 0:
        pass
    importer.finish()

    *moved, kept = client.list_jobs()
    client.stop()
    assert kept.id == urgent.id
    assert [(job.id, job.key, job.func_args, job.run_at.timestamp()) for job in moved] == [
        (job.id, job.key, job.func_args, math.ceil(job.run_at.timestamp())) for job in plain
    ]
