"""What the upgrade to 0003 makes of each kind of row, and what a downgrade makes of that."""

import contextlib
import json
import stat
import uuid
from pathlib import Path

import pytest
import sqlalchemy as sa

from mistral_sched import InvalidJob, SchedulerError, create_scheduler
from mistral_sched.controls import PLAIN, Backoff, Options, Quota, from_json
from mistral_sched.records import LostNode, Schedule, State
from mistral_sched.rules.limits import usage_id
from mistral_sched.stores.sql import migrate, schema
from tests.migrations.common import contents, current, downgrade, execute, insert, restore
from tests.support.manual import ManualClock, ManualEngine
from tests.support.servers import connect

NAME = 'caf\xe9 "50%" \\ \N{PILE OF POO} ,"key":" '
LIMITED = f"~{usage_id(NAME)}~mail"
CORRUPT = [
    "{",
    '{"typed":true,"key":',
    "[1]",
    "null",
    "7",
    '{"novel":1,"key":null}',
    '{"retry":5,"key":null}',
    '{"retry":[0,1,2,3],"key":null}',
    '{"limit":[null],"key":null}',
    '{"timeout":"\\u0000","key":null}',
    '{"timeout":1e999999,"key":null}',
    "[" * 50 + "]" * 50,
]


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def job(job_id, controls=None, **columns):
    text = compact({**controls, "key": controls.get("key")}) if type(controls) is dict else controls
    return {"id": job_id, "run_at": 1, "func_name": "time.time", "controls": text, **columns}


def context(**headers):
    headers = {f"mistral_sched.{name}": value for name, value in headers.items()}
    return compact({"mistral_sched.headers": headers, "mistral_sched.context": None})


def note(name, value, due_at=1e17):
    return {"name": name, "version": "v", "due_at": due_at, "value": value}


RUN = job("run", context=context(schedule="often"))
LOST_NODE = note(
    "lost/gone",
    json.dumps(
        [["gone", NAME, 2.5, False, None, ["a", "b"], "worker", 1.5, None], 3.5, {"j": "f"}]
    ),
    due_at=3603.5,
)


@pytest.fixture
def url(empty_url):
    migrate.upgrade(empty_url, to="0002")
    return empty_url


def upgraded(url, *jobs, notes=()):
    insert(url, "scheduled_jobs", *jobs)
    insert(url, "scheduler_notes", *notes)
    migrate.upgrade(url)
    return {row.id: row for row in rows(url, schema.jobs)}


def rows(url, table):
    with connect(url) as connection:
        return connection.execute(table.select()).all()


def test_controls_become_named_options(url):
    everything = {
        "retry": [3, 0.5, 2, 3600.0],
        "if_waiting": "skip",
        "serial": True,
        "priority": 7,
        "timeout": 1e-3,
        "queue": "mail",
        "limit": [NAME, None, 5, 60.0],
        "keep": 0.0,
        "typed": True,
        "key": NAME,
    }
    jobs = upgraded(
        url,
        job("plain"),
        job("all", everything, queue=LIMITED, priority=7, serial=True, key=NAME),
        job("only columns", {"queue": "mail", "priority": 1}, queue="mail", priority=1),
    )

    assert jobs["plain"].options is jobs["only columns"].options is None
    options = Options(Backoff(3, 0.5, 2, 3600), "skip", 1e-3, Quota(None, 5, 60), 0, typed=True)
    assert from_json(jobs["all"].options) == options
    assert (jobs["all"].limit_name, jobs["all"].queue, jobs["all"].key) == (NAME, "mail", NAME)


def test_only_a_limited_job_that_was_free_to_run_changes_its_state(url):
    controls = {"queue": "mail", "limit": [NAME, 1, None, 1.0]}
    jobs = upgraded(url, *(job(str(n), controls, queue=LIMITED, status=n) for n in range(5)))

    assert [jobs[str(n)].state for n in range(5)] == [State.HELD_UNTIL_DUE, 1, 2, 3, 4]
    assert {(row.queue, row.limit_name) for row in jobs.values()} == {("mail", NAME)}


def test_a_job_that_was_running_has_crashed(url):
    running = {"owner": "gone", "captured_at": 1, "attempt": 3, "crashes": 1}
    jobs = upgraded(
        url,
        job("plain", **running),
        job("limited", {"limit": [NAME, 1, None, 1.0]}, queue=LIMITED, **running),
        job("waiting", owner="gone"),
        job("postponed", attempt=2, postponed=2),
    )

    found = {i: (j.state, j.token, j.attempt, j.crashes, j.postponed) for i, j in jobs.items()}
    assert found == {
        "plain": (State.READY, 3, 3, 2, 0),
        "limited": (State.HELD_UNTIL_DUE, 3, 3, 2, 0),
        "waiting": (State.READY, 0, 0, 0, 0),
        "postponed": (State.READY, 2, 2, 0, 2),
    }
    assert {(row.owner, row.captured_at) for row in jobs.values()} == {(None, None)}


def test_corrupt_controls_stay_corrupt(url):
    queues = ("default", LIMITED)
    jobs = upgraded(url, *(job(str(uuid.uuid4()), c, queue=q) for c in CORRUPT for q in queues))

    assert len(jobs) == 2 * len(CORRUPT)
    for row in jobs.values():
        with pytest.raises(InvalidJob):
            from_json(row.options)
    engine = ManualEngine(url, ManualClock(), queues="default,mail")
    for _ in range(3):
        engine.turn()
    engine.stop()
    assert {row.state for row in rows(url, schema.jobs)} == {State.UNLOADABLE}
    assert downgrade(url) == "0002"


def test_a_schedule_becomes_a_row_and_a_tick_and_its_runs_name_it(url):
    controls = {
        "serial": True,
        "queue": "mail",
        "recurrence": [NAME, None, 0.1, "UTC", False],
        "limit": [NAME, 2, None, 1.0],
        "key": NAME,
    }
    call = {"arguments": "{}", "context": context(program="app")}
    jobs = upgraded(
        url,
        job("recurring-abc", controls, queue="mail", **call),
        job("run", context=context(schedule=NAME)),
        job("run of a script", context=context(program="app", schedule=NAME)),
        job("orphan", context=context(schedule="removed")),
        job("no run", context=compact({"mistral_sched.schedule": NAME})),
        notes=[note("pause/schedule/recurring-abc", "")],
    )

    (row,) = rows(url, schema.schedules)
    assert (row.name, row.cron, row.every, row.timezone) == (NAME, None, 0.1, "UTC")
    assert (row.catch_up, row.serial, row.paused, row.last_run) == (False, True, True, None)
    assert (row.key, row.limit_name, row.queue) == (NAME, NAME, "mail")
    assert (row.arguments, row.context) == tuple(call.values())
    assert from_json(row.options) == PLAIN._replace(limit=Quota(2, None, 1))
    tick = jobs[row.id]
    assert (tick.tick, tick.state, tick.options, tick.limit_name) == (True, 0, None, None)
    assert {i: (j.schedule, j.schedule_id, j.context) for i, j in jobs.items()} == {
        row.id: (NAME, row.id, None),
        "run": (NAME, row.id, None),
        "run of a script": (NAME, row.id, context(program="app")),
        "orphan": ("removed", None, None),
        "no run": (None, None, compact({"mistral_sched.schedule": NAME})),
    }


def test_a_corrupt_schedule_is_listed_and_can_be_removed(url):
    texts = [*CORRUPT, '{"recurrence":[null,7,"x",[],{}],"key":null}']
    upgraded(url, *(job(f"recurring-{n}", text) for n, text in enumerate(texts)))

    client = create_scheduler(url)
    assert [client.remove_recurring(each.name) for each in client.list_recurring()] == [True] * 13
    client.stop()
    assert rows(url, schema.jobs) == []


def test_notes_become_rows(url):
    usage = {"running": {"j": ["gone", 1]}, "starts": [[1.25, 2]], "per": 9.5, "promises": []}
    notes = [
        note("pause/queue/mail", "", due_at=0),
        note(f"limit/~{usage_id(NAME)}~", compact(usage), due_at=70),
        note("limit/~ONLYRUNNING1~", compact(usage | {"starts": [], "per": 0})),
        note(f"wake/{LIMITED}", ""),
        LOST_NODE,
    ]
    upgraded(url, notes=notes)

    assert rows(url, schema.queues) == [("mail", "v")]
    ((*limit, starts, starting, expires_at),) = rows(url, schema.limits)
    assert limit == [usage_id(NAME), None, 9.5]
    assert (json.loads(starts), starting, expires_at) == ([[1.25, 2]], "{}", 70)
    ((*lost, running, expires_at),) = rows(url, schema.lost_nodes)
    assert lost == ["gone", NAME, "worker", "a,b", 1.5, 2.5, 3.5]
    assert (json.loads(running), expires_at) == ({"j": "f"}, 3603.5)


def test_corrupt_notes_do_not_stop_it(url):
    texts = ["", *CORRUPT, '{"per":"x","starts":1}', '[["a"],"b"]']
    prefixes = ("limit/~", "lost/", "last-run/recurring-")
    schedules = (
        job(f"recurring-{n}", {"recurrence": [str(n), None, 1, "UTC", True]})
        for n in range(len(texts))
    )
    notes = [note(f"{prefix}{n}", text) for n, text in enumerate(texts) for prefix in prefixes]
    upgraded(url, *schedules, notes=notes)

    assert rows(url, schema.limits) == rows(url, schema.lost_nodes) == []
    client = create_scheduler(url)
    assert [each.last_run for each in client.list_recurring()] == [None] * len(texts)
    client.stop()


def test_a_downgrade_gives_back_what_was_upgraded(empty_url):
    def comparable():
        tables = contents(empty_url)
        for row in tables["scheduled_jobs"]:
            row["controls"] = json.loads(row["controls"] or "null")
            row["postponed"] = row["postponed"] or 0
            row["crashes"] += row.pop("captured_at") is not None
            del row["owner"]
        notes = {row["name"]: json.loads(row["value"] or "0") for row in tables["scheduler_notes"]}
        for name, value in list(notes.items()):
            if name.startswith("wake/"):
                del notes[name]
            elif name.startswith("limit/"):
                notes[name] = value["starts"], value["per"]
        return tables | {"scheduler_notes": notes}

    restore(empty_url, "0002")
    limited = job("limited", {"queue": "mail", "limit": [NAME, 1, None, 1.0]}, queue=LIMITED)
    insert(empty_url, "scheduled_jobs", RUN, limited)
    insert(empty_url, "scheduler_notes", LOST_NODE)
    before = comparable() | {"scheduler_nodes": []}  # they are evicted

    migrate.upgrade(empty_url)
    downgrade(empty_url)

    assert comparable() == before


@pytest.mark.stores("postgresql")
def test_the_tables_keep_their_grants(url):
    execute(url, "GRANT SELECT ON scheduled_jobs TO PUBLIC")
    migrate.upgrade(url)
    assert execute(url, "SELECT has_table_privilege('public', 'scheduled_jobs', 'SELECT')")[0][0]


@pytest.fixture(params=["SQL_ASCII", "LATIN1"])
def narrow_url(url, request):
    name = f"{sa.make_url(url).database}_narrow"
    narrow = sa.make_url(url).set(database=name).render_as_string(hide_password=False)
    execute(url, f"CREATE DATABASE {name} ENCODING {request.param} LOCALE 'C' TEMPLATE template0")
    try:
        migrate.upgrade(narrow, to="0002")
        yield narrow
    finally:
        execute(url, f"DROP DATABASE {name} WITH (FORCE)")


@pytest.mark.stores("postgresql")
def test_a_name_that_the_encoding_lacks_stops_it(narrow_url):
    insert(narrow_url, "scheduled_jobs", job("a", {"limit": [NAME, 1, None, 1.0]}, queue=LIMITED))
    with pytest.raises(SchedulerError, match=r"not in the encoding \w+; move to UTF8"):
        migrate.upgrade(narrow_url)
    assert current(narrow_url) == "0002"


@pytest.mark.stores("postgresql")
def test_other_text_that_the_encoding_lacks_does_not(narrow_url):
    result, error = json.dumps(NAME), "no \N{SNOWMAN}"
    record = ["run", "failed", 2.0, 3.0, "f", "default", 1, "node", 1.0, "s", False, result, error]
    schedule = job("recurring-1", {"recurrence": ["s", None, 60.0, "UTC", True]})
    notes = [note("last-run/recurring-1", json.dumps(record)), LOST_NODE]
    insert(narrow_url, "scheduled_jobs", job("a", {"timeout": 5.0, "key": NAME}), schedule)
    insert(narrow_url, "scheduler_notes", *notes)

    migrate.upgrade(narrow_url)

    with contextlib.closing(create_scheduler(narrow_url).store) as store:
        assert from_json(store.get(["a"])[0].options) == Options(timeout=5)
        last_run = json.loads(store.read(Schedule)[0].last_run)
        assert (last_run["result"], last_run["error"]) == (result, r"no \u2603")
        assert len(store.read(LostNode)) == 1


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(("before", "after"), [(0o644, 0o600), (0o664, 0o660), (0o640, 0o640)])
def test_a_sqlite_file_that_anybody_can_read_is_closed(url, before, after):
    file = Path(sa.make_url(url).database)
    file.chmod(before)
    create_scheduler(url).stop()
    assert stat.S_IMODE(file.stat().st_mode) == after
