"""Recognises OpenStack Mistral's database.

Its config file cannot be told from ours: `scheduler_type` may be unset, `legacy` or `default`.
"""

from __future__ import annotations

import contextlib

import sqlalchemy as sa

from mistral_sched.config.options import MISTRAL_LEGACY_TABLE
from mistral_sched.stores import store_class
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.mistral import LAYOUTS
from mistral_sched.stores.sql.pool import Link
from mistral_sched.stores.sql.store import SqlStore

DEFAULT_SCHEDULERS_TABLE = LAYOUTS["default"].table


def is_mistrals(url: str, timeout: float) -> bool:
    if not issubclass(store_class(url), SqlStore):
        return False
    with contextlib.closing(Database(url, timeout)) as db:
        return db.for_caller(lambda link: _has_table(link, MISTRAL_LEGACY_TABLE))


def count_default_schedulers_jobs(url: str, timeout: float) -> int:
    def count(link: Link) -> int:
        if not _has_table(link, DEFAULT_SCHEDULERS_TABLE.name):
            return 0
        return int(link.rows(sa.select(sa.func.count(DEFAULT_SCHEDULERS_TABLE.c.id)))[0][0])

    with contextlib.closing(Database(url, timeout)) as db:
        return db.for_caller(count)


def _has_table(link: Link, name: str) -> bool:
    with link.bounded():
        return sa.inspect(link.connection).has_table(name)
