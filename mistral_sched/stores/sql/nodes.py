"""The table of engines and workers, and what a heartbeat learns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from mistral_sched.records import NOT_FAILED, SWEPT, Node, Roster, State
from mistral_sched.stores.sql import conditions as when
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.dialects.base import Expression, force_index
from mistral_sched.stores.sql.pool import Connection
from mistral_sched.stores.sql.schema import jobs, nodes, queues

MAX_ROWS = 5000
"""A heartbeat reads no more jobs than this, lest a backlog time it out and halt its engine."""
_LISTED = [nodes.c[name] for name in Node._fields if name != "report"]


class Nodes:
    def __init__(self, db: Database, extra_columns: Sequence[Expression]) -> None:
        self._db = db
        is_due_soon = jobs.c.run_at <= db.now + when.seconds("soon")
        is_recent = jobs.c.run_at >= when.seconds("since")
        served = jobs.c.queue.in_(sa.bindparam("served", expanding=True))
        first = force_index(
            sa.select(sa.case((served & when.unowned(db.now), 1)).label("free"))
            .select_from(jobs)
            .where(when.READY, is_due_soon, is_recent)
            .order_by(jobs.c.run_at)
            .limit(MAX_ROWS),
            jobs,
            "scheduled_jobs_due",
        ).subquery()
        maybe = (sa.func.count(first.c.free) > 0) | (sa.func.count() == MAX_ROWS)
        held = (
            when.any_row(
                jobs,
                [jobs.c.run_at],
                when.in_states([state]),
                is_recent,
                is_due_soon if state is State.HELD_UNTIL_DUE else sa.true(),
            )
            for state in SWEPT
        )
        expiring = when.any_row(
            jobs,
            jobs.c["state", "expires_at"],
            when.in_states(NOT_FAILED),
            jobs.c.expires_at <= db.now + when.seconds("soon"),
            when.WAITING,
            index="scheduled_jobs_expires",
        )
        findings = (
            db.now,
            sa.select(maybe).scalar_subquery(),
            sa.select(queues.c.name).exists(),
            expiring,
            *held,
            *extra_columns,
            db.dialect.elapsed(),
        )
        survey = sa.select(*(each.label(f"c{n}") for n, each in enumerate(findings))).subquery()
        self._heartbeat = db.dialect.write_then_read(
            nodes.update()
            .where(nodes.c.id == when.ME)
            .values(
                heartbeat_at=db.now,
                stopping=sa.bindparam("is_stopping"),
                report=sa.bindparam("news"),
            ),
            sa.select(*_LISTED, survey).outerjoin_from(survey, nodes, sa.true()),
        )

    def register(self, node: Node) -> None:
        now = self._db.now
        stored = {"started_at": now, "heartbeat_at": now, "queues": ",".join(node.queues)}
        statement = nodes.insert().values(node._asdict() | stored)

        def work(conn: Connection) -> None:
            if not conn.rows(sa.select(nodes.c.id).where(nodes.c.id == node.id)):
                conn.execute(statement)

        self._db.for_engine(work)

    def heartbeat(
        self, node: Node, soon: float, since: float, **more: Any
    ) -> tuple[Roster, Sequence[Any]]:
        """Return the extra columns too. `more` has their parameters."""
        params = {"me": node.id, "is_stopping": node.stopping, "news": node.report}
        given = {**params, "served": list(node.queues), "soon": soon, **more}
        given["since"] = when.finite(since)

        def beat(conn: Connection) -> tuple[Roster, Sequence[Any]]:
            rows = self._heartbeat(conn, given)
            now, unowned, any_paused, expiring, *rest, took = rows[0][len(_LISTED) :]
            now = float(now)  # PostgreSQL hands back the time of a given clock as a Decimal
            self._db.clock.observe(now, conn.asked_at)
            members = sorted(_node(row[: len(_LISTED)]) for row in rows if row[0] is not None)
            held = frozenset(state for state, found in zip(SWEPT, rest, strict=False) if found)
            paused = {row[0]: row[1] for row in conn.tuples(queues.select())} if any_paused else {}
            roster = Roster(now, members, bool(unowned), held, paused, took, bool(expiring))
            return roster, rest[len(SWEPT) :]

        return self._db.for_engine(beat)

    def all(self) -> list[Node]:
        statement = sa.select(*nodes.c[Node._fields]).order_by(nodes.c.id)
        return [_node(row) for row in self._db.for_lookup(lambda conn: conn.tuples(statement))]

    def remove(self, node_id: str, heartbeat_at: float | None) -> bool:
        statement = nodes.delete().where(nodes.c.id == node_id)
        if heartbeat_at is not None:
            statement = statement.where(nodes.c.heartbeat_at == heartbeat_at)
        return self._db.for_engine(lambda conn: conn.execute(statement).rowcount == 1)


def _node(row: Sequence[Any]) -> Node:
    node = Node(*row)
    return node._replace(stopping=bool(node.stopping), queues=tuple(str(node.queues).split(",")))
