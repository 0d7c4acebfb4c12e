"""Runs work on a connection, retries conflicts, and turns driver errors into ours."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import TypeVar

import sqlalchemy as sa

from mistral_sched import awaiting
from mistral_sched.clock import Clock, RemoteClock, StoreClock
from mistral_sched.stores.sql.dialects import dialect_for
from mistral_sched.stores.sql.pool import DRIVER_ERRORS, Connection, Pool

T = TypeVar("T")

POOL_SIZE = 4
_LOOKUP_POOL_SIZE = 2


def off_loop(work: Callable[[], T]) -> T:
    """Do what may block. Within an async session's `run_sync`, its loop goes on meanwhile."""
    return sa.util.await_only(awaiting.in_thread(work)) if awaiting.bridge.get() else work()


class Database:
    def __init__(
        self,
        connection: str | sa.Engine,
        timeout: float,
        clock: Clock | None = None,
        *,
        schema: str | None = None,
    ) -> None:
        self.dialect = dialect_for(connection, timeout, schema)
        self.timeout = timeout
        self.before_first_use: Callable[[Connection], None] | None = None
        # The pools are apart, so that no crowd of callers can hold up a renewal.
        sizes = (POOL_SIZE, POOL_SIZE, _LOOKUP_POOL_SIZE)
        self._pools = [Pool(self.dialect, size) for size in sizes]
        self._callers, self._engine, _ = self._pools
        self._lookups = self._callers

        server_time = self.dialect.server_time()
        self.now: sa.ColumnElement[float]
        if clock is None and server_time is not None:
            self.now = server_time
            self._select_now = str(sa.select(server_time).compile(self.dialect.engine))
            self.clock: StoreClock = RemoteClock(time, lambda: self.for_lookup(self._read_time))
        else:
            self.clock = StoreClock(clock or time)
            self.now = sa.bindparam("now", callable_=self.clock.earliest, type_=sa.Double)

    def expect_engine(self) -> None:
        """Keep lookups from waiting behind a caller's lock or search. A client needs no more."""
        self._lookups = self._pools[-1]

    def for_caller(self, work: Callable[[Connection], T]) -> T:
        return self._run(self._callers, work)

    def for_engine(self, work: Callable[[Connection], T]) -> T:
        return self._run(self._engine, work)

    def for_lookup(self, work: Callable[[Connection], T]) -> T:
        """For short reads that engines and callers both make. See `expect_engine`."""
        return self._run(self._lookups, work)

    def outside_transaction(self, work: Callable[[Connection], T]) -> T:
        """For work that begins its own transactions, even behind a pooler."""
        return self._run(self._callers, work, bare=True)

    def _run(self, pool: Pool, work: Callable[[Connection], T], *, bare: bool = False) -> T:
        """Only a conflict is retried: after any other error, a write may have landed."""
        if awaiting.bridge.get():
            return off_loop(lambda: self._run(pool, work, bare=bare))
        give_up_at = time.monotonic() + self.timeout
        while True:
            conn, reusable = None, False
            try:
                conn = pool.acquire()
                if check := self.before_first_use:
                    check(conn)
                    self.before_first_use = None
                conn.connect()
                if conn.needs_transaction and not bare:
                    with conn.transaction():
                        result = work(conn)
                else:
                    result = work(conn)
                self.dialect.after_work(conn)
                reusable = True
            except DRIVER_ERRORS as error:
                if conn is not None and conn.timed_out:
                    self.close()  # or each idle connection to a frozen server costs a timeout
                cause = getattr(error, "orig", error)
                if not self.dialect.is_conflict(cause) or time.monotonic() > give_up_at:
                    raise self.dialect.translate(error, conn) from None
            else:
                return result
            finally:
                if conn is not None:
                    pool.release(conn, reusable=reusable)
            time.sleep(random.uniform(0, 0.02))

    def close(self) -> None:
        for pool in self._pools:
            pool.close()

    def _read_time(self, conn: Connection) -> None:
        """The shorter the round trip, the better we know the time, and the less late jobs are."""
        self.clock.observe(conn.send(self._select_now, [()]).fetchone()[0], conn.asked_at)
