"""Users' changes to one job, in either table."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime

import sqlalchemy as sa

from mistral_sched.stores.base import Session
from mistral_sched.stores.sql.conditions import FAILED, LIVE_OR_BLOCKED, SCHEDULE, WAITING
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.schema import jobs
from mistral_sched.stores.sql.sessions import Sessions

Write = Callable[[sa.Update | sa.Delete], bool]

_WAITS = sa.and_(~FAILED, WAITING, ~SCHEDULE)


class Edits:
    def __init__(
        self,
        db: Database,
        sessions: Sessions,
        calls: sa.Table,
        legacy_time: Callable[[float], datetime],
    ) -> None:
        self._legacy_time = legacy_time
        self._db = db
        self._sessions = sessions
        self._calls = calls

    def retry(self, job_id: str) -> bool:
        return self._writer(None)(
            jobs.update()
            .where(jobs.c.id == job_id, FAILED, ~SCHEDULE)
            .values(status=LIVE_OR_BLOCKED, run_at=self._db.now, error=None, failed_at=None)
            .values(crashes=0, failures=0, cancelled=False)
        )

    def cancel(self, job_id: str, session: Session | None) -> bool:
        write, calls, this = self._writer(session), self._calls, jobs.c.id == job_id
        remove = jobs.delete().where(this, _WAITS)
        if write(remove) or write(calls.delete().where(calls.c.id == job_id, ~calls.c.processing)):
            return True
        write(jobs.update().where(this, ~FAILED, ~SCHEDULE).values(cancelled=True))
        return write(remove)  # it may have come to wait here in the meantime, as for a retry

    def reschedule(self, job_id: str, run_at: float, session: Session | None) -> bool:
        write, calls = self._writer(session), self._calls
        ours = jobs.update().where(jobs.c.id == job_id, _WAITS, ~jobs.c.cancelled)
        if write(ours.values(run_at=run_at, owner=None)):
            return True
        theirs = calls.update().where(calls.c.id == job_id, ~calls.c.processing)
        return write(theirs.values(execution_time=self._legacy_time(run_at)))

    def _writer(self, session: Session | None) -> Write:
        if session is None:
            return lambda sql: self._db.for_caller(lambda link: link.execute(sql).rowcount == 1)
        return lambda sql: self._sessions.change(session, sql)
