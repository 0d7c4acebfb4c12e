"""`queue_executors`."""

import asyncio
import json
import os
import threading
from dataclasses import replace

import pytest

from mistral_sched import ConfigError
from mistral_sched.cli.target import Target
from mistral_sched.config.settings import load_settings
from tests.support.jobs import reported
from tests.support.waiting import wait_until

ROUTES = {"parse": "process", "web": "asyncio"}


async def locate(**reporting):
    with reported(**reporting) as journal:
        await asyncio.sleep(0)
        journal.record("ran", reporting["name"], thread=threading.current_thread().name)


def run_in_each(cluster, queues):
    for queue in queues:
        cluster.client.schedule(replace(cluster.job(queue, locate), queue=queue))
    return [cluster.journal.wait_for("ran", queue) for queue in queues]


@pytest.mark.stores("sqlite")
def test_each_queue_has_its_executor_and_status_shows_it(cluster, cli, url):
    cluster.scheduler(queue_executors=ROUTES).start()

    default, parse, web = run_in_each(cluster, ["default", *ROUTES])

    assert default.pid == web.pid == os.getpid() != parse.pid
    assert (default.thread[:-2], web.thread) == ("mistral_sched-worker", "mistral_sched-loop")
    expected = {"default": ["local"], "parse": ["process"], "web": ["asyncio"]}

    def shown():
        status = json.loads(cli("status", "--json", "--connection", url)[1])
        return {queue["name"]: queue["executors"] for queue in status["queues"]}

    wait_until(lambda: shown() == expected)
    assert "asyncio" in cli("status", "--connection", url)[1]


@pytest.mark.slow
@pytest.mark.stores("postgresql")
def test_a_worker_runs_what_it_is_sent_in_processes_and_tasks(cluster, broker):
    cluster.options |= {"executor": "amqp", "queues": "default,parse,web"}
    engine = cluster.start(queue_executors={"default": "local"})
    worker = cluster.start(role="worker", queues="parse,web", queue_executors=ROUTES)

    default, parse, web = run_in_each(cluster, ["default", *ROUTES])

    assert (default.pid, web.pid, web.thread) == (engine.pid, worker.pid, "mistral_sched-loop")
    assert parse.pid not in (engine.pid, worker.pid)


def test_each_executor_has_a_size_of_its_own(monkeypatch):
    monkeypatch.setattr("mistral_sched.config.settings.usable_cores", lambda: 64)

    sizes = load_settings(queue_executors=ROUTES).workers_by_queue
    chosen = load_settings(queue_executors=ROUTES, queues="parse,web:5", in_memory_workers=2)

    assert sizes == {"default": 10, "parse": 64, "web": 1000}
    assert chosen.workers_by_queue == {"parse": 2, "web": 5}


def test_one_file_routes_the_queues_of_engines_that_each_serve_some(tmp_path):
    (tmp_path / "a.conf").write_text("[scheduler]\nqueue_executors = parse:process, web:asyncio")
    target = Target([str(tmp_path / "a.conf")], None)
    target.serve_only(["web"])

    assert (target.settings.workers_by_queue, target.settings.routes) == (
        {"web": 1000},
        {"web": "asyncio"},
    )


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"queue_executors": "parse"}, "give each queue an executor"),
        ({"queue_executors": "a:process,a:asyncio"}, "names a queue twice"),
        ({"queue_executors": "a:pigeon"}, "no executor is called 'pigeon'"),
        ({"queue_executors": "prase:process", "queues": "parse"}, "prase, which queues leaves out"),
        ({"queue_executors": "a:amqp"}, "transport_url"),
        ({"queue_executors": "default:process", "scheduler_type": "legacy"}, "legacy scheduler"),
        ({"queue_executors": "a:asyncio", "role": "worker"}, "set executor = amqp"),
        ({"process_max_memory": 200}, "process_max_memory"),
    ],
)
def test_contradictions_are_refused(cluster, options, message):
    with pytest.raises(ConfigError, match=message):
        cluster.scheduler(**options).start()
