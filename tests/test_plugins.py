"""Backends in a package of their own load by name."""

import textwrap

import pytest

from mistral_sched import ConfigError, SchedulerJob, create_scheduler, plugins
from tests.support.waiting import wait_until

ENTRY_POINTS = """
    [mistral_sched.stores]
    acme = acme_sched:AcmeStore
    broken = acme_sched_extra:Store [extra]
    [mistral_sched.coordinators]
    acme = acme_sched:AcmeCoordinator
    [mistral_sched.executors]
    acme = acme_sched:AcmeDriver
"""
MODULE = """
    from mistral_sched.coordination.base import Coordinator
    from mistral_sched.engine.drivers import Driver
    from mistral_sched.engine.pool import ThreadPool
    from mistral_sched.stores.sql.store import SqlStore

    used = set()

    class AcmeStore(SqlStore):
        def __init__(self, connection, settings, clock):
            super().__init__(connection.replace("acme", "sqlite", 1), settings, clock)

        def change(self, *args, **kwargs):
            used.add("store")
            return super().change(*args, **kwargs)

    class AcmeCoordinator(Coordinator):
        def __init__(self, store, settings):
            pass

        def dead(self, node_id, roster, in_contact_for):
            used.add("coordinator")
            return []

    class AcmeDriver(Driver):
        def pool(self, engine, size):
            def work(attempt):
                used.add("executor")
                attempt.run()

            return ThreadPool(size, work)
"""


@pytest.fixture
def acme(tmp_path, monkeypatch):
    """Laid out as an installer would leave it."""
    files = {
        "acme_sched.py": MODULE,
        "acme_sched-1.0.dist-info/entry_points.txt": ENTRY_POINTS,
        "acme_sched-1.0.dist-info/METADATA": "Name: acme-sched\nVersion: 1.0\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(tmp_path)
    # stevedore remembers what was installed when it first looked, in this process and on disk.
    monkeypatch.setattr("stevedore.ExtensionManager.ENTRY_POINT_CACHE", {})
    monkeypatch.setattr("stevedore._cache._c._disable_caching", True)


def test_a_job_runs_on_a_third_partys_store_coordinator_and_executor(acme, tmp_path):
    url = f"acme:///{tmp_path}/jobs.db"
    with create_scheduler(
        url, coordinator="acme", executor="acme", allowed_modules="os"
    ) as scheduler:
        scheduler.wait(scheduler.schedule(SchedulerJob(0.5, func_name="os.getpid")).id, 60)
        used = __import__("acme_sched").used
        wait_until(lambda: used == {"store", "coordinator", "executor"}, message=lambda: used)


@pytest.mark.parametrize(
    ("options", "known"),
    [
        ({"connection": "akme://"}, "known stores are acme, broken, etcd3, mariadb"),
        ({"coordinator": "akme"}, "known coordinators are acme, store, tooz"),
        ({"executor": "akme"}, "known executors are acme, amqp, asyncio, celery"),
    ],
)
def test_an_unknown_name_lists_the_known_ones(acme, tmp_path, options, known):
    with pytest.raises(ConfigError, match=f"is called 'akme'; the {known}"):
        create_scheduler(**{"connection": f"sqlite:///{tmp_path}/jobs.db"} | options).start()


def test_a_missing_library_names_the_extra(acme):
    with pytest.raises(ConfigError, match=r"No module named .*; install acme-sched\[extra\]"):
        plugins.load("store", "broken")
