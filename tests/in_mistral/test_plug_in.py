"""The plug-in, loaded by Mistral and called as Mistral calls it."""

import collections
import multiprocessing
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from mistral import context
from mistral.db import utils as db_utils
from mistral.db.v2 import api as db_api
from oslo_context.context import get_current
from osprofiler import profiler

from mistral_sched import ConfigError, StoreUnavailable
from mistral_sched.integrations.mistral.context import AuthContext
from tests.in_mistral import jobs
from tests.in_mistral.jobs import job
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgresql", "mysql")
once = pytest.mark.stores("postgresql")


@pytest.fixture
def plug_in(load):
    plug_in = load(fixed_delay=3600, in_memory_workers=1)
    plug_in.start()
    return plug_in


def drain(plug_in):
    wait_until(lambda: not plug_in.has_scheduled_jobs())


@pytest.mark.stores("sqlite", "postgresql", "mysql")
def test_a_job_shares_the_fate_of_mistrals_transaction(plug_in):
    with db_api.transaction(read_only=True):
        plug_in.schedule(job(jobs.note, key="k", value="rolled back"))
        assert plug_in.has_scheduled_jobs(key="k", processing=False)
    assert not plug_in.has_scheduled_jobs(key="k")

    with db_api.transaction():
        plug_in.schedule(job(jobs.note, value="committed"))
    plug_in.schedule(job(jobs.note, value="on its own"))
    drain(plug_in)
    assert sorted(jobs.seen) == ["committed", "on its own"]


@once
def test_the_callers_context_and_trace_reach_its_job_and_no_other(plug_in):
    context.set_ctx(context.MistralContext(user_id="ada", roles=("admin",)))
    profiler.init("key", base_id="trace-1")
    plug_in.schedule(job(jobs.note_caller))
    profiler.clean()
    context.set_ctx(None)
    drain(plug_in)
    plug_in.schedule(job(jobs.note_caller))
    drain(plug_in)
    assert jobs.seen == [("ada", "trace-1"), (None, None)]


@once
def test_no_context_is_shared_by_tasks_or_left_on_a_thread(load):
    before = get_current()
    with AuthContext().restore({"auth_token": "ada's"}):
        assert get_current().auth_token == "ada's"
    assert get_current() is before
    with pytest.raises(ConfigError, match="other than asyncio"):
        load(executor="asyncio")


@once
def test_arguments_are_converted_as_mistral_converts_them(plug_in):
    plug_in.schedule(job(jobs.note, value=collections.OrderedDict(a=(1, 2), b={3: None})))
    drain(plug_in)
    serializers = {"value": f"{jobs.__name__}.SetSerializer"}
    plug_in.schedule(job(jobs.note, serializers=serializers, value={1, 2}))
    drain(plug_in)
    assert jobs.seen == [{"a": [1, 2], "b": {"3": None}}, frozenset({1, 2})]


@once
def test_only_what_the_operator_set_overrides_our_defaults(conf, load):
    assert conf.scheduler.fixed_delay == 1
    settings = load().scheduler.settings
    assert (settings.fixed_delay, settings.legacy_table) == (30, "delayed_calls_v2")
    settings = load(fixed_delay=1, engine_timeout=99).scheduler.settings
    assert (settings.fixed_delay, settings.engine_timeout) == (1, 99)


def test_mistrals_lock_holds_up_no_capture_renewal_or_completion(load):
    plug_in = load(captured_job_timeout=1)
    plug_in.start()
    plug_in.schedule(job(jobs.hold, after=0.5))
    with db_api.transaction():
        [stored] = wait_until(lambda: plug_in.scheduler.list_jobs("running"))
        wait_until(lambda: plug_in.scheduler.get(stored.id).captured_at > stored.captured_at)
        jobs.gate.set()
        drain(plug_in)
    assert jobs.seen == ["started"]


def test_a_forked_service_starts_an_engine_of_its_own(plug_in):
    def serve():
        plug_in.start()
        plug_in.schedule(job(jobs.note, value="child"))
        wait_until(lambda: jobs.seen)
        plug_in.stop(graceful=True)

    child = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    plug_in.schedule(job(jobs.note, value="parent"))
    drain(plug_in)
    assert jobs.seen == ["parent"]


@once
def test_a_stop_without_grace_still_records_a_brief_job(plug_in):
    plug_in.schedule(job(jobs.hold))
    wait_until(lambda: jobs.seen)
    threading.Timer(0.2, jobs.gate.set).start()
    plug_in.stop()
    assert not plug_in.has_scheduled_jobs()


@once
def test_mistral_retries_when_the_store_is_away(plug_in, monkeypatch):
    errors = [StoreUnavailable("away")]

    def flaky(**_):
        if errors:
            raise errors.pop()
        return True

    monkeypatch.setattr(plug_in.scheduler, "has_scheduled_jobs", flaky)
    assert db_utils.retry_on_db_error(plug_in.has_scheduled_jobs)(key="k")


@pytest.mark.stores("sqlite")
def test_a_backend_that_mistral_never_loads_does_not_stop_it(load, monkeypatch, caplog):
    monkeypatch.setenv("OS_COORDINATION__BACKEND_URL", "redis://:s3cret@127.0.0.1:1?sentinel=kolla")
    for library in ("tooz", "redis"):
        monkeypatch.setitem(sys.modules, library, None)
    plug_in = load()
    plug_in.start()
    plug_in.schedule(job(jobs.note, value="ran"))
    drain(plug_in)
    assert jobs.seen == ["ran"]
    assert "coordinate through the store" in caplog.text


def python(directory, *arguments, **environment):
    environment |= {"PYTHONPATH": str(Path(__file__).parents[2])}
    options = {"cwd": directory, "env": os.environ | environment, "text": True}
    return subprocess.run([sys.executable, *arguments], capture_output=True, **options)


def test_the_wsgi_application_accepts_our_name(tmp_path):
    (tmp_path / "mistral.conf").write_text(
        "[DEFAULT]\nscheduler_type = mistral_sched\ntransport_url = fake:/\n"
        "[pecan]\nauth_enable = false\n[cron_trigger]\nenabled = false\n"
    )
    code = (
        "from mistral_sched.integrations.mistral.wsgi import application; import oslo_config.cfg;"
        "print(callable(application), oslo_config.cfg.CONF.scheduler_type)"
    )
    done = python(tmp_path, "-c", code, MISTRAL_CONFIG_FILE=str(tmp_path / "mistral.conf"))
    assert done.stdout.endswith("True mistral_sched\n"), done.stderr


def test_the_server_keeps_mistrals_log_and_default_config_file(tmp_path):
    (tmp_path / ".mistral").mkdir()
    (tmp_path / ".mistral/mistral-server.conf").write_text(
        f"[DEFAULT]\nscheduler_type = mistral_sched\ntransport_url = fake:/\nlog_dir = {tmp_path}\n"
    )
    (tmp_path / "mistral-sched-server").write_text(
        "from mistral.cmd import launch; launch.launch_any = print\n"
        "from mistral_sched.integrations.mistral.launcher import main; main()"
    )
    done = python(tmp_path, "mistral-sched-server", HOME=str(tmp_path))
    assert [log.name for log in tmp_path.glob("*.log")] == ["mistral-server.log"], done.stderr


def test_mistrals_suite_fails_on_another_scheduler(tmp_path):
    suite = ["-p", "tests.in_mistral.engine_suite", "--scheduler-type=default", "--pyargs"]
    suite += ["mistral.tests.unit.engine.test_noop_task", "-k", "task1"]
    # With no heartbeats, Mistral leaves no sleeping thread to hold up the exit.
    done = python(tmp_path, "-m", "pytest", *suite, OS_ACTION_HEARTBEAT__CHECK_INTERVAL="0")
    assert "our scheduler was not the one in use" in done.stdout, done.stdout + done.stderr
    assert done.returncode == 1
