"""Named locks, which need a session to themselves."""

from __future__ import annotations

from collections.abc import Sequence

import sqlalchemy as sa

from mistral_sched.stores.sql.lines import LOCK_WAIT, SqlSessionLocks


class NamedLocks(SqlSessionLocks):
    def usable(self) -> bool:
        """A proxy reports a made-up id when a client connects. Galera's locks are per node."""
        with self._session() as link:
            direct = link.execute("SELECT CONNECTION_ID()").scalar() == link.raw.thread_id()
            galera = link.execute("SHOW SESSION VARIABLES LIKE 'wsrep_on'").all()
        return direct and all(row.Value == "OFF" for row in galera)

    def take(self, name: str) -> bool:
        with self._session() as link:
            return bool(link.execute(sa.select(sa.func.get_lock(_lock(name), 0))).scalar())

    def held(self, names: Sequence[str]) -> set[str]:
        with self._session() as link:
            free = link.rows(sa.select(*(sa.func.is_free_lock(_lock(name)) for name in names)))[0]
        return {name for name, is_free in zip(names, free, strict=True) if not is_free}

    def wait_for_release(self, name: str) -> bool:
        got = sa.func.get_lock(_lock(name), LOCK_WAIT)
        statement = sa.select(getattr(sa.func, "if")(got, sa.func.release_lock(_lock(name)), 0))
        with self._session() as link:
            return bool(link.execute(statement, blocks_for=LOCK_WAIT).scalar())


def _lock(name: str) -> str:
    return f"mistral_sched.{name}"
