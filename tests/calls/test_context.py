"""The caller's request context reaches the job, and nowhere else."""

import contextlib
import json
import logging
from contextvars import ContextVar

import pytest

from mistral_sched import JobFailed, cli, create_scheduler
from tests.support import jobs

TOKEN = "gAAAAAB-not-a-real-token"
REQUEST = {"token": TOKEN, "catalog": "caf\N{LATIN SMALL LETTER E WITH ACUTE} '\"\\\0" * 50_000}
REQUEST["roles"] = [TOKEN] * 10_000

restored = ContextVar("restored")


class RequestContext:
    def save(self):
        return REQUEST

    @contextlib.contextmanager
    def restore(self, saved):
        restored.set(saved)
        yield


def check_context_and_fail(**reporting):
    with jobs.reported(**reporting) as journal:
        journal.record("context", reporting["name"], intact=restored.get() == REQUEST)
        raise RuntimeError("so that there is something to show")


def with_sql_logging(connection, **options):
    logging.getLogger("sqlalchemy").setLevel(logging.DEBUG)
    return create_scheduler(connection, **options)


@pytest.mark.parametrize("scheduler_type", ["default", "legacy"])
def test_megabyte_context_round_trips_and_its_token_is_never_shown(
    cluster, journal, host, scheduler_type, caplog, capsys
):
    assert len(json.dumps(REQUEST)) > 2**20
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "sqlalchemy")
    cluster.options |= {"context": RequestContext(), "scheduler_type": scheduler_type}
    client = cluster.scheduler()
    with host.begin() as connection:
        stored = client.schedule(cluster.job("job", check_context_and_fail), session=connection)

    engine = cluster.start(factory=with_sql_logging)
    with pytest.raises(JobFailed, match="something to show") as failure:
        client.wait(stored.id, timeout=30)
    for command in (["list"], ["show", stored.id]):
        assert cli.main(["jobs", *command, "--connection", cluster.url]) == 0

    assert [event.intact for event in journal.events("context")] == [True]
    shown = {
        "reprs": repr([stored, client.get(stored.id), failure.value]),
        "command output": "".join(capsys.readouterr()),
        "caller's log": caplog.text,
        "engine's log": engine.log(),
    }
    assert [place for place, text in shown.items() if TOKEN in text] == []
    assert all(shown.values())
