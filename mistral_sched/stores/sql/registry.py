"""The table of engines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from mistral_sched.records import Node, Roster
from mistral_sched.stores.base import Registry
from mistral_sched.stores.sql import conditions as when
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.pool import Link, Rows
from mistral_sched.stores.sql.queries import any_row, naive_utc
from mistral_sched.stores.sql.schema import jobs, nodes, notes

EFFORT = 5000
"""A heartbeat reads no more jobs than this, lest a backlog time it out and halt its engine."""


class SqlRegistry(Registry):
    def __init__(self, db: Database, calls: sa.Table) -> None:
        self._db = db
        served = jobs.c.queue.in_(sa.bindparam("served", expanding=True))
        first = when.by_due_index(
            sa.select(sa.case((served & when.unowned(db.now), 1)).label("free"))
            .select_from(jobs)
            .where(when.LIVE, jobs.c.run_at <= db.now + when.seconds("soon"))
            .order_by(jobs.c.run_at)
            .limit(EFFORT)
        ).subquery()
        maybe = (sa.func.count(first.c.free) > 0) | (sa.func.count() == EFFORT)
        unowned = sa.select(maybe).scalar_subquery()
        due = calls.c.execution_time
        legacy = any_row(due, due <= sa.bindparam("soon_at"), ~calls.c.processing)
        parked = any_row(jobs.c.run_at, when.UNSETTLED) | any_row(jobs.c.run_at, when.BLOCKED)
        limited = any_row(jobs.c.queue, when.LIVE, when.IN_A_LINE)
        noted = any_row(notes.c.due_at, notes.c.due_at <= db.now + when.seconds("soon"))
        survey = sa.select(
            db.now.label("now"),
            unowned.label("unowned"),
            legacy.label("legacy"),
            parked.label("parked"),
            (limited | noted).label("admission"),
        ).subquery()
        self._heartbeat = db.dialect.write_then_read(
            nodes.update()
            .where(nodes.c.id == sa.bindparam("me"))
            .values(
                heartbeat_at=db.now,
                stopping=sa.bindparam("is_stopping"),
                report=sa.bindparam("news"),
            ),
            sa.select(
                survey, *(nodes.c[name] for name in Node._fields if name != "report")
            ).outerjoin_from(survey, nodes, sa.true()),
        )

    def register(self, node: Node) -> None:
        now = self._db.now
        stored = {"started_at": now, "heartbeat_at": now, "queues": ",".join(node.queues)}
        statement = nodes.insert().values(node._asdict() | stored)

        def work(link: Link) -> None:
            if not link.rows(sa.select(nodes.c.id).where(nodes.c.id == node.id)):
                link.execute(statement)

        self._db.for_engine(work)

    def heartbeat(self, node: Node, soon: float) -> Roster:
        clock = self._db.clock
        soon_at = naive_utc(clock.earliest() + soon)
        params = {
            "me": node.id,
            "is_stopping": node.stopping,
            "news": node.report,
            "served": list(node.queues),
            "soon": soon,
            "soon_at": soon_at,
        }

        def beat(link: Link) -> Rows:
            rows = self._heartbeat(link, params)
            clock.observe(rows[0][0], link.asked_at)
            return rows

        rows = self._db.for_engine(beat)
        now, *findings = rows[0][:5]
        members = sorted(read_node(row[5:]) for row in rows if row[5] is not None)
        return Roster(now, members, *map(bool, findings))

    def nodes(self) -> list[Node]:
        statement = sa.select(*nodes.c[Node._fields]).order_by(nodes.c.id)
        return [read_node(row) for row in self._db.for_caller(lambda link: link.rows(statement))]

    def evict(self, node: Node) -> bool:
        return self._delete(nodes.c.id == node.id, nodes.c.heartbeat_at == node.heartbeat_at)

    def unregister(self, node_id: str) -> None:
        self._delete(nodes.c.id == node_id)

    def _delete(self, *where: sa.ColumnElement[bool]) -> bool:
        statement = nodes.delete().where(*where)
        return self._db.for_engine(lambda link: link.execute(statement).rowcount == 1)


def read_node(row: Sequence[Any]) -> Node:
    node = Node(*row)
    return node._replace(queues=tuple(str(node.queues).split(",")))
