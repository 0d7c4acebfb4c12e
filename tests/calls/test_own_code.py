"""What an unset `allowed_modules` allows: the application's own code, and nothing else."""

import functools
import importlib
import os
import subprocess
import sys
import textwrap
import zipfile
from unittest import mock

import pytest

from mistral_sched import InvalidJob, SchedulerJob, create_scheduler
from mistral_sched.calls.loading import Loader, Unloadable
from mistral_sched.cli.target import Target
from mistral_sched.config.settings import load_settings
from mistral_sched.executors.kubernetes.template import Template
from mistral_sched.testing import ManualScheduler
from tests.support.waiting import wait_until

WORK = "def work(**arguments):\n    return 'ran'\n"
TRAP = "import pathlib\npathlib.Path({trap!r}).touch()\n" + WORK

LIBRARY = """
import functools

def work(**arguments):
    return "library"

def careful(function):
    return functools.wraps(function)(lambda **arguments: function(**arguments))

def careless(function):
    return lambda *positional, **arguments: function(*positional, **arguments)

class Task:
    def __init__(self, function=None):
        self.function = function
    def __call__(self, **arguments):
        return self.function(**arguments)
    def execute(self, **arguments):
        return "library"
    def serialize(self, value):
        return value
    deserialize = serialize
"""
APPLICATION = """
import functools, os, pathlib, shop_library
from os import getpid
from shop_library import Task, careful, careless, work as borrowed

def work(**arguments):
    return "ran"

@careful
def tidy(): return "ran"
@careless
@careless
def untidy(): return "ran"
@Task
def task(): return "ran"
@functools.cache
def cached(): return "ran"

class Report(Task):
    @careless
    def send(self): return "ran"

report, runner = Report(), Task(work)
preset, foreign_preset = functools.partial(work, a=1), functools.partial(borrowed, a=work)
execute = runner.execute

def make_library_object():
    return Task()
"""
CELERY_TASKS = """
import celery

app = celery.Celery(set_as_current=False)

@app.task(shared=False)
def plain(): pass
@app.task(shared=False, bind=True)
def bound(self): pass
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A function that writes files into a folder, and puts that on the import path."""
    before = set(sys.modules)

    def install(folder, files):
        for name, text in files.items():
            path = tmp_path / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text).replace("{trap!r}", repr(str(tmp_path / "trap"))))
        monkeypatch.syspath_prepend(tmp_path / folder)
        return tmp_path / folder

    yield install
    for name in set(sys.modules) - before:
        if name.startswith("shop"):
            del sys.modules[name]
    assert not (tmp_path / "trap").exists(), "a module was imported before it was judged"


@pytest.fixture
def shop(install):
    install("project/.venv/lib/site-packages", {"shop_library.py": LIBRARY})
    install("project", {"shop.py": APPLICATION})


def error_of(job, **options):
    with ManualScheduler(**options) as scheduler:
        stored = scheduler.schedule(job)
        scheduler.run_due()
        kept = scheduler.get(stored.id)
    return kept and kept.error


def assert_refused(path):
    with pytest.raises(Unloadable, match="outside allowed_modules"):
        Loader([]).load(path)


@pytest.mark.parametrize(
    "path",
    [
        "subprocess.getoutput",
        "builtins.print",
        "time.time",  # built in
        "os.path.exists",  # frozen
        "_sqlite3.connect",  # an extension
        "this.main",  # importing it would print
        "sqlalchemy.create_engine",
        "mistral_sched.create_scheduler",
        "mistral_sched.cli.main",
    ],
)
def test_the_standard_library_installed_code_and_our_own_are_outside(path):
    assert_refused(path)
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "folder", ["project/.venv/lib/site-packages", "lib/dist-packages", ".deps/shop-1-any.whl"]
)
def test_an_installed_module_is_judged_without_being_imported(install, folder):
    install(folder, {"shop/__init__.py": TRAP, "shop/__main__.py": TRAP, "shop_one.py": TRAP})
    for path in ("shop.work", "shop.__main__.work", "shop.absent.work", "shop_one.work"):
        assert_refused(path)


@pytest.mark.parametrize("zipped", [False, True])
def test_a_library_that_is_installed_beside_the_application_is_outside(
    install, tmp_path, monkeypatch, zipped
):
    files = {
        "shop/__init__.py": "",
        "shop/jobs.py": WORK,
        "shop.egg-info/SOURCES.txt": "shop/__init__.py\nshop/jobs.py\n",
        "shop.egg-info/top_level.txt": "shop\n",
        "shop_library/__init__.py": TRAP,
        "shop_library-1.dist-info/RECORD": "shop_library/__init__.py,,\n",
    }
    folder = install("src", files)
    if zipped:
        with zipfile.ZipFile(tmp_path / "shop.pyz", "w") as archive:
            for name in files:
                archive.write(folder / name, name)
        monkeypatch.syspath_prepend(tmp_path / "shop.pyz")

    assert Loader([]).load("shop.jobs.work")() == "ran"
    assert_refused("shop_library.work")


def test_each_part_of_a_namespace_package_is_judged_alone(install):
    install("site-packages", {"shop/library/__init__.py": TRAP})
    install("src", {"shop/jobs.py": WORK})

    assert Loader([]).load("shop.jobs.work")() == "ran"
    assert_refused("shop.library.work")


def test_a_missing_module_is_reported_as_missing_and_found_once_it_is_there(install):
    loader = Loader([])
    with pytest.raises(Unloadable, match="no such module"):
        loader.load("shop.work")
    install("src", {"shop.py": WORK})
    assert loader.load("shop.work")() == "ran"


@pytest.mark.usefixtures("shop")
class TestWhatOwnCodeHolds:
    @pytest.mark.parametrize("allowed", [[], ["shop"]], ids=["by default", "by name"])
    def test_its_functions_run_however_a_library_wraps_them(self, allowed):
        for name in ("work", "tidy", "untidy", "task", "cached", "report.send"):
            assert Loader(allowed).load(f"shop.{name}")() == "ran"
        assert Loader([]).load("shop.preset")() == "ran"

    def test_a_celery_task_runs_but_does_not_lead_to_its_app(self, install):
        install("tasks", {"shop_tasks.py": CELERY_TASKS})
        for name in ("plain", "bound"):
            assert error_of(SchedulerJob(0, None, f"shop_tasks.{name}")) is None
            assert_refused(f"shop_tasks.{name}.apply")
            assert_refused(f"shop_tasks.{name}.app.send_task")

    @pytest.mark.parametrize(
        "name",
        [
            "os.getpid",
            "getpid",
            "borrowed",
            "shop_library.work",
            "Task",
            "runner",
            "runner.execute",
            "report.execute",
            "execute",
            "task.execute",
            "foreign_preset",
        ],
    )
    def test_what_it_borrows_is_outside(self, name):
        assert_refused(f"shop.{name}")

    def test_factories_serializers_and_classes_do_not_lead_outside(self):
        for job in [
            SchedulerJob(0, "shop.make_library_object", "execute"),
            SchedulerJob(0, "shop.Report", "execute"),
            SchedulerJob(0, None, "shop.Report"),
            SchedulerJob(0, None, "shop.work", {"a": 1}, {"a": "shop.make_library_object"}),
        ]:
            assert "leads to shop_library, which is outside allowed_modules" in error_of(job)
            assert error_of(job, allowed_modules=".,shop_library") is None
        assert error_of(SchedulerJob(0, "shop.Report", "send")) is None
        assert error_of(SchedulerJob(0, None, "shop.work", {"a": 1}, {"a": "shop.Report"})) is None

    @pytest.mark.parametrize("autospec", [None, True])
    def test_a_mock_may_stand_in_for_a_job(self, autospec):
        with mock.patch("shop.work", autospec=autospec) as work:
            assert error_of(SchedulerJob(0, None, "shop.work", {"a": 1})) is None
        work.assert_called_once_with(a=1)


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"executor": "process"}, marks=pytest.mark.slow),
    ],
)
def test_a_job_outside_is_kept_and_runs_once_it_is_allowed(url, tmp_path, options):
    folder = tmp_path / "made"
    job = SchedulerJob(func_name="os.mkdir", func_args={"path": str(folder)})
    with create_scheduler(url, fixed_delay=0.05, random_delay=0, **options) as engine:
        stored = engine.schedule(job)
        wait_until(lambda: (kept := engine.get(stored.id)) and kept.state == "failed")
        assert "`allowed_modules = .,tests,os`" in engine.get(stored.id).error
    assert not folder.exists()

    with create_scheduler(url, allowed_modules=".,os", fixed_delay=0.05, random_delay=0, **options):
        wait_until(folder.exists)


def test_a_star_allows_everything_an_empty_list_is_the_default_and_names_bind_clients():
    job = SchedulerJob(func_name=os.getpid)
    assert error_of(job, allowed_modules="*") is None
    assert "allowed_modules" in error_of(job, allowed_modules=[])
    with pytest.raises(InvalidJob, match="allowed_modules"):
        error_of(job, allowed_modules=["tests"])


def test_the_installed_package_that_made_the_scheduler_is_allowed_and_a_launcher_is_not(install):
    application = """
        from mistral_sched.testing import ManualScheduler
        import shop_launcher

        def direct():
            return ManualScheduler()

        def launched():
            return shop_launcher.launch(ManualScheduler)
    """
    install(
        "site-packages",
        {
            "shop/web/__init__.py": "",
            "shop/web/main.py": application,
            "shop/web/jobs.py": WORK,
            "shop/other.py": TRAP,
            "shop_launcher.py": "def launch(factory):\n    return factory()\n" + WORK,
        },
    )
    main = importlib.import_module("shop.web.main")
    for make in (main.direct, main.launched):
        with make() as scheduler:
            paths = ["shop.web.jobs.work", "shop.other.work", "shop_launcher.work"]
            scheduler.schedule_many(SchedulerJob(func_name=path) for path in paths)
            scheduler.run_due()
            assert {job.func_name for job in scheduler.list_jobs("failed")} == set(paths[1:])


@pytest.mark.slow
@pytest.mark.parametrize("maker", ["create_scheduler", "aio.create_async_scheduler"])
def test_an_installed_program_s_children_allow_what_it_does(install, tmp_path, maker):
    program = f"""
        import mistral_sched, mistral_sched.aio

        def here():
            pass

        if __name__ == "__main__":
            made = mistral_sched.{maker}("sqlite:///jobs.db", executor="process")
            with getattr(made, "sync", made) as engine:
                for function in ("shop.jobs.work", here):
                    engine.wait(engine.schedule(mistral_sched.SchedulerJob(0, None, function)).id)
    """
    files = {"shop/__init__.py": "", "shop/__main__.py": program, "shop/jobs.py": WORK}
    environment = os.environ | {"PYTHONPATH": str(install("site-packages", files))}
    run = functools.partial(subprocess.run, cwd=tmp_path, check=True, timeout=120)
    run([sys.executable, "-m", "shop"], env=environment)


def test_a_library_that_is_run_as_the_program_is_outside(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", zipfile.__spec__, raising=False)
    assert_refused("__main__.anything")


def test_the_fixture_allows_an_installed_application_that_the_tests_import(install, request):
    install("site-packages", {"shop.py": WORK})
    importlib.import_module("shop")
    scheduler = request.getfixturevalue("manual_scheduler")
    scheduler.schedule_many(SchedulerJob(func_name=path) for path in ("shop.work", "time.time"))
    scheduler.run_due()

    assert [job.func_name for job in scheduler.list_jobs()] == ["time.time"]


@pytest.mark.stores("sqlite")
def test_mistral_is_allowed_in_mistral_and_on_its_database(url, sql):
    assert "mistral" in load_settings(scheduler_type="mistral_sched").allowed_modules
    assert "mistral" not in Target([], url).store_settings.allowed_modules
    sql.exec_driver_sql("CREATE TABLE delayed_calls_v2 (id INTEGER)")
    assert "mistral" in Target([], url).store_settings.allowed_modules


def test_a_pod_is_told_what_its_engine_allows(tmp_path, monkeypatch):
    path = tmp_path / "pod.yaml"
    path.write_text("spec: {containers: [{name: job, image: shop}]}")
    settings = load_settings(pod_template=str(path)).for_application(["shop"])
    (container,) = Template(settings).manifest("name", {}, {}, [])["spec"]["containers"]
    (given,) = (each for each in container["env"] if each["name"].endswith("ALLOWED_MODULES"))
    monkeypatch.setenv(given["name"], given["value"])

    assert Target([], None).settings.allowed_modules == (".", "shop")


@pytest.mark.usefixtures("shop")
def test_a_default_client_uses_a_library_s_serializer_and_leaves_the_judging_to_engines():
    job = SchedulerJob(0, None, "shop.work", {"a": 1}, {"a": "shop_library.Task"})
    assert "shop_library.Task is outside allowed_modules" in error_of(job)
