"""The key `version` names the layout. `mistral_sched.migrations.etcd` converts the older one.

Releases 0.1.0 and 0.2.0 both wrote layout 0001. They check the version only once, and store jobs
with no condition, so etcd cannot refuse one of their clients that is still connected. Instead the
two layouts share no key, and each heartbeat moves over what such a client has written since.
"""

from __future__ import annotations

import importlib
import logging
import time
from typing import Any

from mistral_sched.errors import ConfigError, SchemaError
from mistral_sched.stores.etcd import address, ops
from mistral_sched.stores.etcd.client import Client
from mistral_sched.stores.etcd.layout import Layout
from mistral_sched.stores.etcd.ops import Item, Span
from mistral_sched.stores.etcd.table import Table
from mistral_sched.stores.migrations import REVISION, Migrations

LOG = logging.getLogger(__name__)

_OLD = "0001"
_UPGRADING = f"{_OLD}-to-{REVISION}"
"""No release opens a store that has this version."""
_MOVE_FOR = 0.5  # seconds, so that the heartbeat returns in time


class EtcdMigrations(Migrations):
    def current(self) -> str | None:
        version = _read_version(self._connect())
        return version and _name(version)

    def upgrade(self) -> str:
        client = self._connect()
        table = Table(client)
        while _name(version := _version(client)) == _OLD:
            _step().shut_out_old_engines(table, version, _UPGRADING, self.settings.engine_timeout)
        if _name(version) not in (_UPGRADING, REVISION):
            require_current(client)
        _step().move_all(table, since=version.revision if _name(version) == _UPGRADING else 0)
        client.write([ops.put(version.key, REVISION)])
        return REVISION

    def upgrade_sql(self, since: str | None) -> list[str]:
        raise ConfigError("this store has no SQL to print; run `db upgrade` without --sql")

    def downgrade(self, to: str | None) -> str:
        raise ConfigError(
            "etcd has no `db downgrade`; `db copy` to a SQLite file, downgrade that, and copy it "
            "to a new prefix with the older release"
        )

    def _connect(self) -> Client:
        return Client(address.parse(self.url), self.settings.store_timeout)


def require_current(client: Client) -> None:
    if (found := _name(_version(client))) != REVISION:
        remedy = "upgrade the mistral-sched package, or use another prefix"
        if found in (_OLD, _UPGRADING):
            remedy = "stop its engines and workers, and run `mistral-sched db upgrade`"
        raise SchemaError(
            f"{client.address} has schema {found!r}, and this version needs {REVISION}; {remedy}"
        )


def late_writes(keys: Layout) -> list[Span]:
    """Where an older client puts jobs, pauses and records."""
    return [Span.under(f"{keys.base}{folder}/") for folder in ("job", "note", "ended")]


def move_late_writes(table: Table) -> None:
    LOG.warning("A client of an older version still writes to %s; upgrade it", table.client.address)
    _step().move_all(table, since=0, until=time.monotonic() + _MOVE_FOR)


def _step() -> Any:
    """It builds on this package, and few processes need it."""
    return importlib.import_module("mistral_sched.migrations.etcd")


def _version(client: Client) -> Item:
    """A fresh prefix needs nothing but this key."""
    while (version := _read_version(client)) is None:
        key = Layout(client.address.prefix).version
        create = {"compare": [ops.unchanged(key, 0)], "success": [ops.put(key, REVISION)]}
        client.transact(create, repeatable=True)
    return version


def _read_version(client: Client) -> Item | None:
    request = {"success": [ops.get(Layout(client.address.prefix).version)]}
    return next(iter(ops.items(client.transact(request, repeatable=True).parts[0])), None)


def _name(version: Item) -> str:
    return version.value.decode(errors="replace")
