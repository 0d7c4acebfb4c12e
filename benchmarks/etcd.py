"""An etcd server of one member, in the part of a trial's database."""

from __future__ import annotations

from mistral_sched.stores.etcd import address, ops
from mistral_sched.stores.migrations import REVISION
from tests.support.etcd import Etcd


class EtcdDatabase:
    """A table is a directory of the store's layout."""

    def __init__(self, server: Etcd, released: bool) -> None:
        self.url = server.url
        self.version = server.post("maintenance/status")["version"]
        self._server = server
        folder = "" if released else f"{REVISION}/"
        self._root = f"{address.parse(server.url).prefix}/:{folder}"

    def check_durable(self) -> None:
        """Unless started with a flag that is never passed here, etcd syncs every commit."""

    def is_empty(self, table: str) -> bool:
        return not self.count(table)

    def count(self, table: str) -> int:
        request = ops.count(ops.Span.under(f"{self._root}{table}/"))["request_range"]
        return int(self._server.post("kv/range", **request).get("count", 0))

    def settle(self) -> None:
        self._server.compact()

    analyze = settle

    def statements(self) -> None:
        """Its requests are not comparable with SQL statements."""
