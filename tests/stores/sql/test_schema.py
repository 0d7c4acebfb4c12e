"""The page about the tables is true: it names all that there is, and its queries work."""

import re
from datetime import datetime, timezone
from pathlib import Path

import pytest
import sqlalchemy as sa

from mistral_sched import Limit, SchedulerJob
from mistral_sched.records import Edit, State
from mistral_sched.stores.queries import Filter
from mistral_sched.stores.sql import schema
from tests.support import plain_jobs
from tests.support.plain_jobs import job
from tests.support.rows import NOW, new_jobs
from tests.support.servers import connect

PAGE = (Path(__file__).parents[3] / "docs/reference/tables.md").read_text()
QUERIES = re.findall(r"^### (.*\?)\n(?s:.*?)```sql\n((?s:.*?));\n```", PAGE, re.MULTILINE)


def test_the_page_names_every_table_column_and_index():
    names = {*schema.metadata.tables, *schema.jobs.c.keys(), schema.VIEW, schema.VERSION_TABLE}
    names |= {index.name for index in schema.jobs.indexes}

    assert {name for name in names if f"`{name}`" not in PAGE} == set()
    assert re.findall(r"^\| (\d) \|", PAGE, re.MULTILINE) == [str(int(state)) for state in State]


def test_the_view_gives_states_by_name_and_times_as_timestamps(url, store):
    in_2096 = 4e9
    store.insert(new_jobs(len(State), state=State, run_at=in_2096))
    store.insert(new_jobs(1, captured_at=NOW, run_at=in_2096) + new_jobs(1, tick=True))

    with connect(url) as sql:
        rows = sql.exec_driver_sql(f"SELECT * FROM {schema.VIEW} ORDER BY id").all()

    assert [(row.state, row.waits_for) for row in rows] == [
        ("ready", None),
        *[("failed", None)] * 2,
        *[("held", reason) for reason in ("key", "key", "run_at", "limit", "children", "signal")],
        ("failed", None),
        ("running", None),
    ]
    assert "context" not in rows[0]._fields
    for shown, seconds in ((rows[0].run_at, in_2096), (rows[-1].captured_at, NOW)):
        moment = datetime.fromisoformat(str(shown))
        assert moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp() == seconds


@pytest.fixture
def busy(start_engine):
    engine = start_engine("alpha")
    scheduler = engine.scheduler
    scheduler.schedule_many([job(keep=60), SchedulerJob(func_name=plain_jobs.fail)])
    engine.turn()
    scheduler.schedule_many([job(60, key="order-7", serial=True, queue="mail")] * 2)
    scheduler.schedule_many([job(limit=Limit("api", concurrent=1))] * 3)
    scheduler.add_recurring("nightly", job(), cron="0 3 * * *")
    engine.release()
    [child, _] = scheduler.store.find(Filter(key="order-7"), 2, order="id").jobs
    scheduler.store.change([Edit(child, {"parent": "a-parent"})])
    scheduler.store.capture(
        engine.engine.node_id, [scheduler.schedule(job()).id], 0, from_anyone=True
    )


@pytest.mark.usefixtures("busy")
def test_the_queries_give_the_right_answers(url):
    succeed, fail = (f"{plain_jobs.__name__}.{name}" for name in ("succeed", "fail"))
    first_columns = {
        "What is in each queue?": [
            ("default", "failed", 1),
            ("default", "held", 2),
            ("default", "ready", 1),
            ("default", "running", 1),
            ("mail", "held", 1),
            ("mail", "ready", 1),
        ],
        "What is running, and where?": [(succeed, "alpha", 1)],
        "Which functions fail most?": [(fail, 1)],
        "Why has a key's job not started?": [("ready", None), ("held", "key")],
        "Which limits hold jobs back?": [("api", 1, 2)],
        "Which children is a parent waiting for?": [("a-parent", "ready", 1)],
        "When is each schedule next due?": [(succeed, "0 3 * * *", False)],
        "How long do jobs take?": [(succeed, 1)],
    }
    assert [question for question, _ in QUERIES] == list(first_columns)
    assert len(QUERIES) == PAGE.count("```sql")

    with connect(url) as sql:
        for question, query in QUERIES:
            wanted = first_columns[question]
            assert [row[: len(wanted[0])] for row in sql.execute(sa.text(query))] == wanted
