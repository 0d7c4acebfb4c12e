"""Commands and engines that are given Mistral's config file, or its database."""

import json
import sys

import pytest
from oslo_config import cfg

from mistral_sched import ConfigError, create_scheduler
from mistral_sched.legacy.mistral import TABLES
from tests.support.plain_jobs import job
from tests.support.servers import connect

pytestmark = pytest.mark.stores("sqlite")
FILE = ("--config-file", "mistral.conf")
each_type = pytest.mark.parametrize("kind", ["", "legacy", "default", "mistral_sched"])


@pytest.fixture
def configure(cli, url, tmp_path):
    """Gives the database Mistral's tables. The function writes and parses its file."""
    with connect(url) as database:
        for table in TABLES.values():
            table.create(database)

    def configure(kind, more=""):
        text = f"[DEFAULT]\nscheduler_type = {kind}\n[database]\nconnection = {url}\n{more}"
        (tmp_path / "mistral.conf").write_text(text)
        conf = cfg.ConfigOpts()
        conf(FILE)
        return conf

    return configure


@each_type
def test_only_mistrals_server_may_take_its_jobs(cli, url, configure, kind):
    configure(kind)
    for command in (("engine", *FILE), ("worker", *FILE), ("engine", "--connection", url)):
        status, _, complaint = cli(*command)
        assert status == 1
        assert "mistral-sched-server" in complaint or (kind, command[0]) == ("legacy", "worker")


def test_other_queues_and_tables_are_not_mistrals(cli, configure):
    """The listener stops each engine, just after the point at which it would be refused."""
    stopper = "[scheduler]\nlistener_classes = no.such.Listener\n"
    configure("mistral_sched", stopper)
    assert "listeners" in cli("engine", "--queue", "mail", *FILE)[2]
    configure("default", f"{stopper}legacy_table = delayed_calls")
    assert "listeners" in cli("engine", *FILE)[2]


@pytest.mark.stores("sqlite", "postgresql", "mysql")
def test_mistrals_own_jobs_are_counted(cli, url, configure):
    mistral = create_scheduler(url, scheduler_type="legacy", legacy_table="delayed_calls_v2")
    mistral.schedule_many([job(3600)] * 3)
    mistral.stop()
    with connect(url) as database:
        database.execute(TABLES["default"].insert().values(id="one"))
    for kind in ("", "legacy"):
        configure(kind)
        _, output, note = cli("status", "--json", *FILE)
        assert json.loads(output)["jobs"]["scheduled"] == 3
        assert "Mistral's default scheduler has 1 " in note
        assert len(json.loads(cli("jobs", "list", "--json", *FILE)[1])["jobs"]) == 3


@pytest.mark.parametrize(
    "backend_url",
    ["redis://:s3cret@127.0.0.1:1", "s3cret", "redis://:$s3cret@127.0.0.1:1", "file:///a # s3cret"],
)
def test_an_unusable_backend_url_does_not_stop_mistral(
    cli, configure, backend_url, monkeypatch, caplog
):
    monkeypatch.setitem(sys.modules, "tooz.drivers.redis", None)
    more = f"[coordination]\nbackend_url = {backend_url}\n"
    with create_scheduler(conf=configure("mistral_sched", more)) as scheduler:
        scheduler.wait(scheduler.schedule(job()).id, 60)
    status, output, _ = cli("check", *FILE)
    assert (status, "backend_url" in caplog.text) == (0, True)
    assert "s3cret" not in caplog.text + output

    asked_for = configure("mistral_sched", f"{more}[scheduler]\ncoordinator = tooz")
    with pytest.raises(ConfigError, match="backend_url"):
        create_scheduler(conf=asked_for).start()
