"""A URL with several hosts, of which one is the primary."""

from __future__ import annotations

import re
import weakref
from typing import Any

import sqlalchemy as sa

from mistral_sched.stores.sql.pool import Connection

_HOST = r"(?:\[[0-9A-Fa-f:.]+\]|[\w.-]+)(?::\d+)?"
_URL = re.compile(rf"(postgres[\w+]*://(?:[^@]*@)?)({_HOST}(?:,{_HOST})+)((?:[/?].*)?)")
_PORT = re.compile(r":(\d+)$")


def move_hosts_to_query(text: str) -> str:
    """Turn libpq's `a:5432,b:5432`, which SQLAlchemy cannot read, into its own spelling."""
    match = _URL.fullmatch(text)
    if not match or not re.search(r"[:\]].*,|,.*\[", match[2]):  # it reads `a,b:5432`
        return text
    hosts = match[2].split(",")
    names = ",".join(_PORT.sub("", host).strip("[]") for host in hosts)
    ports = ",".join(port[1] if (port := _PORT.search(host)) else "5432" for host in hosts)
    path, _, query = match[3].partition("?")
    return f"{match[1]}{path or '/'}?host={names}&port={ports}&{query}".rstrip("&")


def count_hosts(url: sa.URL) -> int:
    given = url.normalized_query.get("host") or [url.host or ""]
    return sum(text.count(",") + 1 for text in given)


class Primary:
    """Follows the server that takes writes, from one failover to the next."""

    def __init__(self) -> None:
        self._address = ("", "")
        self._conns: dict[weakref.ref[Connection], object] = {}

    def connect(self, dialect: Any, _record: object, args: Any, params: dict[str, Any]) -> Any:
        """Try the last primary first: a frozen host before it would cost a timeout each time."""
        hosts, ports = params["host"].split(","), str(params.get("port") or 5432).split(",")
        if len(ports) not in (1, len(hosts)) or "hostaddr" in params:
            return dialect.connect(*args, **params)
        order = list(zip(hosts, [port or "5432" for port in ports] * len(hosts), strict=False))
        first = order.index(self._address) if self._address in order else 0
        names, numbers = zip(*order[first:], *order[:first], strict=True)
        try:
            return dialect.connect(
                *args, **params | {"host": ",".join(names), "port": ",".join(numbers)}
            )
        except dialect.loaded_dbapi.Error:
            # libpq goes no further than a host that hangs up, as a dead server's forwarder does.
            self._address = order[(first + 1) % len(order)]
            raise

    def note(self, conn: Connection, identity: object) -> None:
        """On finding another server, cut the connections to the old one: it may never answer."""
        self._address = (conn.raw.info.host, str(conn.raw.info.port))
        self._conns[weakref.ref(conn)] = identity
        for ref, theirs in self._conns.copy().items():
            if (old := ref()) is None or theirs != identity:
                self._conns.pop(ref, None)
                if old is not None:
                    old.interrupt()
