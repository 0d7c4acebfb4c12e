"""Mistral's library, in this process, on a fresh database."""

import pytest

# isort: off
import mistral.cmd
import mistral.db.v2.api  # noqa: F401 - settles an import cycle

# isort: on
from mistral import context
from mistral.db.sqlalchemy import base as db
from mistral.db.v2.sqlalchemy import models
from mistral.scheduler import base
from oslo_config import cfg

from mistral_sched.integrations.mistral.launcher import allow_plug_in
from mistral_sched.stores.sql import migrate
from tests.in_mistral import jobs


@pytest.fixture
def conf(empty_url):
    allow_plug_in()
    url = empty_url.replace("postgresql://", "postgresql+psycopg2://")
    cfg.CONF([], default_config_files=[], default_config_dirs=[])
    cfg.CONF.set_override("connection", url, "database")
    cfg.CONF.set_override("scheduler_type", "mistral_sched")
    # Before Mistral's tables, which it must leave alone.
    migrate.upgrade(url, legacy_table="delayed_calls_v2")
    models.Workbook.metadata.create_all(db.get_engine())
    jobs.seen.clear()
    jobs.gate.clear()
    yield cfg.CONF
    context.set_ctx(None)
    db.get_engine().dispose()
    db._facade = None
    cfg.CONF.reset()


@pytest.fixture
def load(conf, monkeypatch):
    """A function that has Mistral load its scheduler, given `[scheduler]` options."""
    loaded = []

    def load(**options):
        for name, value in options.items():
            monkeypatch.setenv(f"OS_SCHEDULER__{name.upper()}", str(value))
        conf.clear_override("scheduler_type")  # also empties oslo.config's cache
        conf.set_override("scheduler_type", "mistral_sched")
        base.destroy_system_scheduler()
        loaded.append(base.get_system_scheduler())
        return loaded[-1]

    yield load
    jobs.gate.set()
    for plug_in in loaded:
        plug_in.stop(graceful=True)
