"""`check --jobs`, the option `imports`, and `--version`."""

import importlib
import json
import subprocess
import sys
import traceback
from importlib import metadata

import pytest

from mistral_sched import ConfigError, SchedulerJob, create_scheduler
from mistral_sched.cli.target import Target
from mistral_sched.config.settings import load_settings
from mistral_sched.executors.kubernetes.template import Template
from mistral_sched.testing import ManualScheduler
from tests.support.engines import PATIENCE

pytestmark = pytest.mark.stores("sqlite")

BEFORE = """
import enum, functools
from pydantic import BaseModel, Field
print("loading")

class Colour(enum.Enum):
    RED = 1
    BLUE = 2

class Refund(BaseModel):
    cents: int = 0

class Till:
    def __init__(self): raise SystemExit("the factory was called")
    def close(self): ...

def with_session(function):
    return functools.wraps(function)(lambda **kwargs: function(session=None, **kwargs))

def paint(colour: Colour, note: str = ""): raise SystemExit("a job was run")
def refund(refund: Refund): ...
def greet(name): ...
@with_session
def tidy(session, table): ...
"""


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def deploy(code):
        sys.modules.pop("shop", None)
        (tmp_path / "shop.py").write_text(code)
        importlib.invalidate_caches()

    yield deploy
    sys.modules.pop("shop", None)


@pytest.fixture
def check(cli, url):
    def check(*arguments):
        status, output, _ = cli("check", "--json", "--connection", url, *arguments)
        answer = json.loads(output)
        assert status == (not answer["ok"])
        return status, {f["function"]: (f["jobs"], *f["schedules"]) for f in answer["functions"]}

    return check


@pytest.fixture
def stored(client, deploy):
    deploy(BEFORE)
    shop, call = importlib.import_module("shop"), SchedulerJob.call
    client.schedule_many(
        [
            *(call(shop.paint, shop.Colour.RED) for _ in range(3)),
            call(shop.paint, shop.Colour.BLUE, "x" * 20_000).options(queue="art"),
            call(shop.refund, shop.Refund(cents=500)),
            SchedulerJob(9, None, "shop.greet", {"name": "Ada"}, key="k", serial=True),
            SchedulerJob(9, None, "shop.tidy", {"table": "t"}),
            SchedulerJob(9, "shop.Till", "close"),
        ]
    )
    client.add_recurring("daily", call(shop.greet, "Bo"), every=86400)


@pytest.mark.any_store
def test_check_names_each_function_whose_jobs_would_fail(stored, deploy, check, client):
    before, greet = client.list_jobs(), {"shop.greet": (1, "daily")}
    for old, new, wanted in [
        ("", "", {}),
        ("def paint", "def draw", {"shop.paint": (4,)}),
        ("    BLUE = 2\n", "", {"shop.paint": (1,)}),
        ("cents", "pence", {"shop.refund": (1,)}),
        ("greet(name)", "greet(name, language='en')", {}),
        ("greet(name)", "greet(name, language)", greet),
        ("greet(name)", "greet(who)", greet),
        ("greet(name): ...", "greet(name): yield", greet),
        ("def close", "def shut", {"shop.Till().close": (1,)}),
        ("__init__(self)", "__init__(self, conf)", {"shop.Till().close": (1,)}),
        ("def close(self): ...", "def __init__(self): self.close = print", {}),
    ]:
        deploy(BEFORE.replace(old, new))
        assert check("--jobs") == (bool(wanted), wanted), new
    assert client.list_jobs() == before


def test_check_says_why_and_keeps_to_the_queues_given(stored, deploy, check, cli, url):
    deploy("import missing_library")

    assert check() == (0, {})
    assert check("--queue", "art") == (1, {"shop.paint": (1,)})
    status, output, _ = cli("check", "--jobs", "--connection", url)

    assert status == 1
    assert "shop.paint: 4 jobs (first " in output
    assert "), the schedule daily: cannot load shop.greet" in output
    assert "missing_library" in output


def test_check_reads_every_page_and_the_legacy_table(url, client, check):
    client.schedule_many([SchedulerJob(func_name="gone.away")] * 10_001)
    create_scheduler(url, scheduler_type="legacy").schedule(SchedulerJob(func_name="gone.away"))
    assert check("--jobs") == (1, {"gone.away": (10_002,)})


def test_check_obeys_allowed_modules_and_only_warns_of_a_script(client, check):
    client.schedule(SchedulerJob(func_name="__main__.greet"))
    assert [check("--jobs", *strict)[0] for strict in ([], ["--strict"])] == [0, 1]
    client.schedule(SchedulerJob(func_name="os.getpid"))
    assert check("--jobs") == (1, {"__main__.greet": (1,), "os.getpid": (1,)})


def test_a_failed_job_fails_the_check_until_it_is_purged(url, check, cli):
    with ManualScheduler(url) as scheduler:
        scheduler.schedule_many([SchedulerJob(func_name=name) for name in ("gone.a", "gone.b")])
        scheduler.run_due()
    cli("jobs", "purge", "--function", "gone.a", "--connection", url)
    assert check("--jobs") == (1, {"gone.b": (1,)})


@pytest.mark.parametrize(
    ("act", "status"),
    [
        ("start()", 0),
        ("add_recurring('daily', job, every=5)", 0),
        ("remove_recurring('daily')", 0),
        ("schedule(job)", 1),
        ("run_recurring('daily')", 1),
        ("cancel_all(key='k')", 1),
        ("pause_recurring('daily')", 1),
    ],
)
def test_check_lets_no_module_change_the_store(url, stored, client, deploy, check, act, status):
    before = client.list_jobs(), client.list_recurring()
    lines = "import mistral_sched as ms", "job = ms.SchedulerJob(func_name=greet)"
    deploy("\n".join([BEFORE, *lines, f"ms.create_scheduler({url!r}).{act}"]))

    assert check("--jobs")[0] == status

    assert (client.list_jobs(), client.list_recurring(), client.store.nodes()) == (*before, [])


def test_check_refuses_what_cannot_be_a_queue(url, cli):
    assert cli("check", "--queue", "mail,art", "--connection", url)[0] == 2


def is_imported(name):
    return name in sys.modules


@pytest.mark.parametrize("executor", ["local", "asyncio", "process"])
def test_imports_come_before_the_first_job(cluster, deploy, executor):
    deploy("")
    scheduler = cluster.scheduler(imports=["shop"], executor=executor)
    job = scheduler.schedule(SchedulerJob.call(is_imported, "shop").options(keep=60))
    assert not is_imported("shop")

    with scheduler:
        assert scheduler.result(job.id, PATIENCE) is True


def test_a_pod_is_given_its_engines_imports_and_listeners(tmp_path, monkeypatch):
    path = tmp_path / "pod.yaml"
    path.write_text("spec: {containers: [{name: job, image: shop}]}")
    given = {"imports": ("shop", "shop.logs"), "listener_classes": ("shop.Alerter",)}
    pod = Template(load_settings(pod_template=str(path), **given)).manifest("name", {}, {}, [])
    for variable in pod["spec"]["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "x"))

    assert {name: getattr(Target([], None).settings, name) for name in given} == given


BROKEN = "def set_up():\n    raise KeyError('DSN')\nset_up()"


def test_an_import_that_fails_stops_the_start(cluster, deploy):
    deploy(BROKEN)
    scheduler = cluster.scheduler(imports=["shop"])
    for start in (scheduler.start, lambda: ManualScheduler(cluster.url, imports="shop")):
        with pytest.raises(ConfigError, match="importing shop raised KeyError") as raised:
            start()
        assert type(raised.value.__cause__) is KeyError
    assert (scheduler.health().started, scheduler.store.nodes()) == (False, [])


def test_so_does_one_that_fails_only_in_a_child(cluster, deploy):
    deploy("")
    importlib.import_module("shop")
    module = sys.modules["shop"]
    deploy(BROKEN)
    sys.modules["shop"] = module
    with pytest.raises(ConfigError, match="in a child process, importing shop") as raised:
        cluster.scheduler(imports=["shop"], executor="process").start()
    assert "in set_up" in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "command", ["engine", "worker", "pod --job=1 --delivery=1 --queue=default", "check"]
)
def test_a_command_shows_why_an_import_failed(url, deploy, tmp_path, monkeypatch, command):
    deploy(BROKEN)
    monkeypatch.setenv("OS_SCHEDULER__IMPORTS", "shop")
    arguments = [sys.executable, "-m", "mistral_sched", *command.split(), "--connection", url]

    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 1
    assert "importing shop raised KeyError('DSN')" in done.stdout + done.stderr
    assert command == "check" or "line 2, in set_up" in done.stderr


def test_an_import_may_set_up_a_commands_logging(url, deploy, tmp_path, monkeypatch):
    deploy("import logging\nlogging.basicConfig(format='ours: %(message)s')")
    monkeypatch.setenv("OS_SCHEDULER__IMPORTS", "shop")
    command = f"pod --job=1 --delivery=1 --queue=default --connection={url}".split()
    arguments = [sys.executable, "-m", "mistral_sched", *command]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr.startswith("ours: There is no job 1")


def test_version(cli):
    assert cli("--version") == (0, f"mistral-sched {metadata.version('mistral-sched')}\n", "")
