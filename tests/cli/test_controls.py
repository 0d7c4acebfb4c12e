"""The job controls, from the command line."""

import io
import json
import shlex
import sys
from datetime import datetime, timezone

import pytest

from mistral_sched import SchedulerJob, create_scheduler
from mistral_sched.cli import build_parser, main
from mistral_sched.cli.submit import fields_from_flags, read_jobs
from mistral_sched.job import Limit, Retry
from tests.cli.test_main import client, shell, start_blocked_job  # noqa: F401
from tests.support.shell import read_until
from tests.support.waiting import wait_until

# ruff: noqa: F811

GOOD = '{"func_name": "app.write"}'


@pytest.fixture
def cli(client, tmp_path, monkeypatch, capsys):
    """Runs a command in this process, which is much quicker, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    client.list_jobs()  # creates the file

    def run(command, status=0):
        try:
            returned = main([*shlex.split(command), "--connection", "sqlite:///jobs.db"])
        except SystemExit as stop:
            returned = stop.code
        out, err = capsys.readouterr()
        assert returned == status, err
        assert "unexpected" not in err
        return (err if status else out).strip()

    return run


def test_flags_and_lines_describe_the_same_job(tmp_path):
    flags = (
        "submit app.f --args '{\"a\": 1}' --key k --if-waiting skip --serial --priority 7 "
        "--timeout 9 --queue mail --run-at 2100-01-01T00:00:00Z --retry-attempts 4 "
        "--retry-delay 0 --retry-backoff 3 --retry-max-delay 60 "
        "--limit acme --limit-concurrent 3 --limit-rate 10 --limit-per 60"
    )
    fields = {"func_name": "app.f", "func_args": {"a": 1}, "key": "k", "if_waiting": "skip"}
    fields |= {"serial": True, "priority": 7, "timeout": 9, "queue": "mail"}
    retry = {"attempts": 4, "delay": 0, "backoff": 3, "max_delay": 60}
    limit = {"name": "acme", "concurrent": 3, "rate": 10, "per": 60}
    line = fields | {"run_at": "2100-01-01T00:00:00Z", "retry": retry, "limit": limit}
    path = tmp_path / "jobs"
    path.write_text(json.dumps(line))

    at = datetime(2100, 1, 1, tzinfo=timezone.utc)
    wanted = SchedulerJob(**fields, run_at=at, retry=Retry(**retry), limit=Limit(**limit))
    assert (
        SchedulerJob(**fields_from_flags(build_parser().parse_args(shlex.split(flags)))) == wanted
    )
    read = read_jobs(str(path), {"run_after": 5}, max_job_size=10_000)
    assert list(read.values()) == [wanted]


def test_a_job_is_shown_with_its_controls_and_a_skip_prints_the_waiting_one(cli):
    first = cli("submit app.write --key k --serial --priority 7 --queue mail")
    assert cli("submit app.write --key k --if-waiting skip") == first
    shown = dict(line.split(None, 1) for line in cli(f"jobs show {first}").splitlines())
    assert (shown["queue:"], shown["priority:"], shown["serial:"]) == ("mail", "7", "True")


def test_a_file_may_be_untidy_and_takes_its_defaults_from_flags(cli, client, monkeypatch):
    text = f'\ufeff{GOOD}\r\n\r\n  {{"func_name": "app.b", "queue": "own", "key": "\u2028"}} \r\n'
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    jobs = map(client.get, cli("submit --file - --queue mail").split())
    assert [(job.queue, job.key) for job in jobs] == [("mail", None), ("own", "\u2028")]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (b"{", "not JSON"),
        (b"[]", "JSON object"),
        (b'{"func_args": ' + b"[" * 100_000, "nested"),
        (b"\xff", "UTF-8"),
        (b"{}", "func_name"),
        (b'{"func": "app.f"}', "did you mean func_name?"),
        (b'{"func_name": "app.f", "run_at": 5}', "run_at"),
        (b'{"func_name": "app.f", "retry": 3}', "retry"),
        (b'{"func_name": "app.f", "retry": {"tries": 3}}', "attempts"),
        (b'{"func_name": "app.f", "serial": true}', "give the job a key"),
        (b'{"func_name": "app.f", "limit": "acme"}', "object with a name"),
        (b'{"func_name": "app.f", "limit": {"rate": 1}}', "object with a name"),
        (b'{"func_name": "app.f", "limit": {"name": "a", "rates": 1}}', "did you mean rate?"),
        (b'{"func_name": "app.f", "limit": {"name": "a"}}', "concurrent, rate or both"),
        (b'{"func_name": "app.f", "limit": {"name": [], "rate": 1}}', "limit.name"),
    ],
    ids=range(15),
)
def test_a_bad_line_is_named_and_nothing_is_scheduled(cli, client, tmp_path, line, expected):
    (tmp_path / "jobs").write_bytes(GOOD.encode() + b"\n\n" + line)
    message = cli("submit --file jobs", status=1)
    assert "jobs, line 3: " in message
    assert expected in message
    assert client.list_jobs() == []


@pytest.mark.parametrize(
    ("command", "status", "expected"),
    [
        ("submit", 2, "--file"),
        ("submit app.f --file x", 2, "not allowed"),
        ("submit --file absent", 1, "cannot read absent"),
        ("submit app.f --priority 101", 1, "priority"),
        ("submit app.f --retry-backoff nan", 1, "retry.backoff"),
        ("jobs cancel x", 1, "there is no job"),
        ("jobs reschedule x", 2, "--run-after"),
        ("jobs reschedule x --run-after 0", 1, "there is no job"),
        ("recurring add n app.f", 2, "--cron"),
        ("recurring add n app.f --cron '61 * * * *'", 1, "cron"),
        ("recurring add n app.f --cron @daily --timezone Mars", 1, "timezone"),
        ("recurring remove n", 1, "there is no schedule"),
        ("recurring pause n", 1, "there is no schedule"),
        ("recurring resume n", 1, "there is no schedule"),
        ("recurring run n", 1, "there is no schedule"),
        ("queues pause Mail", 1, "lower-case"),
        ("queues resume ''", 1, "name of a queue"),
        ("submit app.f --limit 5", 1, "add --limit-concurrent N or --limit-rate N"),
        ("submit app.f --limit-rate 0", 1, "add --limit NAME"),
        ("submit app.f --limit a --limit-concurrent 1 --limit-per 9", 1, "add --limit-rate"),
        ("submit app.f --limit a --limit-concurrent 0", 1, "limit.concurrent"),
        ("submit app.f --limit a --limit-rate 1 --limit-per 0", 1, "limit.per"),
        ("submit app.f --limit '' --limit-rate 1", 1, "limit.name"),
    ],
)
def test_a_mistake_is_explained(cli, command, status, expected):
    assert expected in cli(command, status)


def test_a_waiting_job_is_moved_and_cancelled(cli, client):
    job_id = cli("submit app.write")
    cli(f"jobs reschedule {job_id} --run-at 2100-01-01T00:00:00Z")
    assert client.get(job_id).run_at.year == 2100
    cli(f"jobs cancel {job_id}")
    assert client.get(job_id) is None


def test_a_running_job_is_neither_moved_nor_removed(cli, shell, client):
    _, job = start_blocked_job(shell, client)
    assert "is running" in cli(f"jobs reschedule {job.id} --run-after 5", status=1)
    assert "told to stop" in cli(f"jobs cancel {job.id}", status=1)


def test_purge_removes_only_failed_jobs_that_are_old_enough(cli, client, tmp_path):
    waiting = cli("submit app.write --run-after 3600")
    with create_scheduler(f"sqlite:///{tmp_path / 'jobs.db'}") as engine:
        failed = engine.schedule(SchedulerJob(func_name="json.loads"))
        wait_until(lambda: engine.list_jobs("failed"))
    assert "has failed already" in cli(f"jobs cancel {failed.id}", status=1)
    assert cli("jobs purge --older-than 3600") == "Removed 0 failed jobs."
    assert cli("jobs purge") == "Removed 1 failed job."
    assert [job.id for job in client.list_jobs()] == [waiting]


def test_a_schedule_is_added_changed_and_removed(cli, client):
    assert "every 90 s" in cli("recurring add report app.report --every 90")
    times = "--cron @daily --timezone Asia/Tokyo --no-catch-up"
    cli(f"recurring add report app.report {times} --queue q")
    _, row = cli("recurring list").splitlines()
    assert row.endswith("T15:00:00.000+00:00  app.report  q      @daily (Asia/Tokyo)  -")
    assert [schedule.catch_up for schedule in client.list_recurring()] == [False]
    cli("recurring remove report")
    assert client.list_recurring() == []


def test_a_schedule_is_paused_run_by_hand_and_resumed(cli, client):
    cli("recurring add report app.report --every 90 --limit acme --limit-rate 2")
    cli("recurring pause report")
    assert cli("recurring list").splitlines()[1].split()[:2] == ["report", "paused"]
    assert "paused schedules: report" in cli("status")
    assert client.get(cli("recurring run report")).limit == Limit("acme", rate=2)
    cli("recurring resume report")
    assert json.loads(cli("recurring list --json"))["recurring"][0]["paused"] is False


def test_a_queue_is_paused_and_resumed(cli):
    job_id = cli("submit app.write --queue mail --run-at 2001-01-01T00:00:00Z")
    cli("queues pause mail")
    assert "The queue mail is paused" in cli(f"jobs show {job_id}")
    rows = [line.split() for line in cli("status").splitlines()]
    assert ["paused", "queues:", "mail"] in rows
    assert [row[-2] for row in rows if row[:1] == ["mail"]] == ["paused"]
    assert cli("queues resume mail") == "The queue is resumed."
    assert cli("queues resume mail") == "The queue was not paused."


def test_pausing_a_queue_that_nobody_serves_gets_a_warning(cli, capsys):
    assert main(["queues", "pause", "mial", "--connection", "sqlite:///jobs.db"]) == 0
    assert "no live engine serves the queue mial" in capsys.readouterr().err


def test_a_limit_is_shown_with_its_name_as_text(cli):
    limit = "--limit '<b>%s é' --limit-concurrent 3 --limit-rate 9 --limit-per 0.5"
    job_id = cli(f"submit app.write --run-at 2001-01-01T00:00:00Z {limit}")
    assert "<b>%s é (3 at once, 9 in any 0.5 s)" in cli(f"jobs show {job_id}")
    assert "0 of 3 running, 0 of 9 started in the last 0.5 s" in cli("status")
    [listed] = json.loads(cli("jobs list --json"))["jobs"]
    wanted = {"name": "<b>%s é", "concurrent": 3, "rate": 9, "per": 0.5}
    assert (listed["limit"], listed["queue"], listed["blocked"]) == (wanted, "default", False)


def test_an_engine_serves_the_queues_that_it_is_given(cli, shell, client):
    assert "queue" in shell.fails("engine", "--queue", "Mail:0")
    other = cli("submit os.getpid")
    shell.env["OS_SCHEDULER__HEARTBEAT_INTERVAL"] = "0.2"
    shell.env["OS_SCHEDULER__ALLOWED_MODULES"] = "os"
    engine = shell.spawn("engine", "--queue", "mail:2", "--queue", "sms")
    read_until(engine.stderr, "queues mail:2,sms:10")
    cli("submit os.getpid --queue sms --wait 60")
    assert client.get(other).state == "waiting"
