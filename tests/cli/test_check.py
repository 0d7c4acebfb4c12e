"""`check` passes only if an engine could start and work."""

import json
import sys
import threading

import pytest
import sqlalchemy as sa
from oslo_config import cfg

from mistral_sched import ConfigError, SchedulerJob, create_scheduler
from mistral_sched.stores.sql.dialects import postgresql
from mistral_sched.stores.sql.schema import schedules
from tests.support.plain_jobs import job
from tests.support.servers import connect
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite")
released = threading.Event()


def hang():
    released.wait(60)


def troubles(cli, *arguments):
    status, output, _ = cli("check", "--json", "--strict", *arguments)
    found = {f["check"]: f for f in json.loads(output)["checks"] if f["result"] != "ok"}
    assert status == bool(found)
    return {name: f"{f['result']}: {f['detail']}" for name, f in found.items()}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[coordination]\nbackend_url = redis://:s3cret@127.0.0.1:1", "client library for redis"),
        ("[coordination]\nbackend_url = s3cret", "set coordinator = store"),
        ("[scheduler]\ncoordinator = oracle", "no coordinator is called"),
        ("[scheduler]\nlistener_classes = no.such.Listener", "cannot set up the listeners"),
        ("[scheduler]\nrole = worker", "set executor = amqp"),
    ],
)
def test_what_stops_an_engine_fails_the_check(cli, url, tmp_path, monkeypatch, text, said):
    monkeypatch.setitem(sys.modules, "tooz.drivers.redis", None)
    (tmp_path / "a.conf").write_text(f"[database]\nconnection = {url}\n{text}")
    conf = cfg.ConfigOpts()
    conf(["--config-file", "a.conf"])
    with pytest.raises(ConfigError, match=said):
        create_scheduler(conf=conf).start()

    found = troubles(cli, "--config-file", "a.conf")["engine"]
    assert (found.startswith("failed"), said in found, "s3cret" in found) == (True, True, False)


@pytest.mark.stores("postgresql")
def test_a_read_only_store_fails_the_check(cli, url, monkeypatch):
    read_only = "options=-cdefault_transaction_read_only%3Don"
    monkeypatch.setenv("OS_DATABASE__CONNECTION_PARAMETERS", read_only)
    found = troubles(cli, "--connection", url)["connection"]
    assert (found.startswith("failed"), "read-only" in found) == (True, True)


@pytest.mark.stores("postgresql")
def test_a_long_snapshot_gets_a_warning(cli, url, monkeypatch):
    with connect(url) as database:
        database.exec_driver_sql("BEGIN ISOLATION LEVEL REPEATABLE READ")
        pid = database.scalar(sa.text("SELECT pg_backend_pid()"))
        assert troubles(cli, "--connection", url) == {}

        at_once = postgresql._OLD_SNAPSHOT.replace("'5 min'", "'0 s'")
        monkeypatch.setattr(postgresql, "_OLD_SNAPSHOT", at_once)
        found = troubles(cli, "--connection", url)["store"]
        assert found.startswith(f"warning: process {pid} has held a snapshot")
        assert cli("check", "--connection", url)[0] == 0


def test_a_stored_schedule_of_six_fields_gets_a_warning(cli, url):
    scheduler = create_scheduler(url)
    scheduler.add_recurring("report", job(), cron="30 6 * * *")
    scheduler.stop()
    assert troubles(cli, "--connection", url) == {}
    with connect(url) as database:  # as an earlier release stored it
        database.execute(schedules.update().values(cron="30 6 * * * *"))
    assert troubles(cli, "--connection", url)["schedules"].startswith("warning: the cron of report")


def test_a_queue_whose_workers_are_all_stuck_is_reported_until_one_returns(cli, url):
    def problems():
        return json.loads(cli("status", "--json", "--connection", url)[1])["problems"]

    released.clear()
    options = {"queues": "zeta:1,alpha:1", "heartbeat_interval": 0.1, "node_name": "one"}
    node = ("--connection", url, "--node", "one")
    with create_scheduler(url, **options) as scheduler:
        try:
            stuck = SchedulerJob(func_name=hang, queue="zeta", timeout=0.05)
            scheduler.schedule_many([stuck, stuck])  # the first gets a stand-in
            (problem,) = wait_until(problems)
            assert problem.startswith("Every worker for zeta on one is stuck")
            assert troubles(cli, *node) == {"node": f"failed: {problem}"}
        finally:
            released.set()
        wait_until(lambda: not problems())
        assert troubles(cli, *node) == {}


@pytest.mark.stores("postgresql")
def test_commands_and_hosts_reach_the_schema_in_connection_parameters(cli, empty_url, tmp_path):
    (tmp_path / "a.conf").write_text(
        f"[database]\nconnection = {empty_url}\nconnection_parameters = options=-csearch_path%3Dapp"
    )
    conf = cfg.ConfigOpts()
    conf(["--config-file", "a.conf"])
    with connect(empty_url) as database:
        database.execute(sa.text("CREATE SCHEMA app"))
        assert cli("db", "upgrade", "--config-file", "a.conf")[0] == 0
        for connection in (None, empty_url, sa.make_url(empty_url)):
            scheduler = create_scheduler(connection, conf=conf)
            scheduler.schedule(job())
            scheduler.stop()
        assert sa.inspect(database).get_table_names("public") == []
        assert database.scalar(sa.text("SELECT count(*) FROM app.scheduled_jobs")) == 3
