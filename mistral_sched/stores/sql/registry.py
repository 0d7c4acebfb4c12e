"""The table of engines."""

from __future__ import annotations

import sqlalchemy as sa

from mistral_sched.records import Node, Roster
from mistral_sched.stores.base import Registry
from mistral_sched.stores.sql import conditions as when
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.pool import Link
from mistral_sched.stores.sql.queries import any_row, naive_utc
from mistral_sched.stores.sql.schema import jobs, nodes


class SqlRegistry(Registry):
    def __init__(self, db: Database, calls: sa.Table) -> None:
        self._db = db
        unowned = any_row(
            jobs.c.run_at,
            when.LIVE,
            jobs.c.run_at <= db.now + when.seconds("soon"),
            when.unowned(db.now),
        )
        due = calls.c.execution_time
        legacy = any_row(due, due <= sa.bindparam("soon_at"), ~calls.c.processing)
        survey = sa.select(
            db.now.label("now"), unowned.label("unowned"), legacy.label("legacy")
        ).subquery()
        self._heartbeat = db.dialect.write_then_read(
            nodes.update()
            .where(nodes.c.id == sa.bindparam("me"))
            .values(heartbeat_at=db.now, stopping=sa.bindparam("is_stopping")),
            sa.select(survey, *(nodes.c[name] for name in Node._fields)).outerjoin_from(
                survey, nodes, sa.true()
            ),
        )

    def register(self, node_id: str, name: str, coordinator: str | None = None) -> None:
        now = self._db.now
        statement = nodes.insert().values(
            id=node_id,
            name=name,
            started_at=now,
            heartbeat_at=now,
            stopping=False,
            coordinator=coordinator,
        )

        def work(link: Link) -> None:
            if not link.rows(sa.select(nodes.c.id).where(nodes.c.id == node_id)):
                link.execute(statement)

        self._db.for_engine(work)

    def heartbeat(self, node_id: str, *, stopping: bool, soon: float) -> Roster:
        clock = self._db.clock
        soon_at = naive_utc(clock.earliest() + soon)
        params = {"me": node_id, "is_stopping": stopping, "soon": soon, "soon_at": soon_at}
        asked_at = clock.local.monotonic()
        rows = self._db.for_engine(lambda link: self._heartbeat(link, params))
        now, unowned, legacy = rows[0][:3]
        clock.observe(now, asked_at)
        members = sorted(Node(*row[3:]) for row in rows if row[3] is not None)
        return Roster(now, members, bool(unowned), bool(legacy))

    def evict(self, node: Node) -> bool:
        return self._delete(nodes.c.id == node.id, nodes.c.heartbeat_at == node.heartbeat_at)

    def unregister(self, node_id: str) -> None:
        self._delete(nodes.c.id == node_id)

    def _delete(self, *where: sa.ColumnElement[bool]) -> bool:
        statement = nodes.delete().where(*where)
        return self._db.for_engine(lambda link: link.execute(statement).rowcount == 1)
