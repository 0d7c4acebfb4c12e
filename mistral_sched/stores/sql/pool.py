"""Connections of our own, on which no call waits for ever.

Drivers offer no timeout that covers a stalled network, and testing a connection with a query
would double our statements. Holding each connection's socket gives both: a watchdog shuts an
overdue one down, and an idle one that has become readable was closed by the server.
"""

from __future__ import annotations

import contextlib
import math
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import sqlalchemy as sa

from mistral_sched.forking import ForkAware

if TYPE_CHECKING:
    from mistral_sched.stores.sql.dialects.base import Dialect

DRIVER_ERRORS = (sa.exc.DBAPIError, OSError, UnicodeError)
MAX_IDLE = 60.0
FORK_WAITS = 1.0
"""For a connection that is being opened. Its driver may hold OpenSSL's or the resolver's locks."""
_FRESH = 0.0005
"""A connection that answered so recently is not looked at, which would cost a thread switch."""

T = TypeVar("T")
Params = Mapping[str, Any]
Rows = Sequence[Sequence[Any]]

# poll() needs no descriptor of its own and has no limit on their numbers; eventlet removes it.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class AnyConnection(Protocol):
    """What statements are run on: a `Connection` of ours, or a caller's transaction."""

    dialect: Dialect
    schemas: Mapping[str, str]
    """Where each table is, if the connection's settings are not ours to choose."""
    prepared: Any
    """The statements that its session keeps, where the dialect can prepare any."""

    def execute(self, statement: sa.Executable, params: Params | None = None) -> Any: ...
    def tuples(self, statement: sa.Executable, params: Params | None = None) -> Rows: ...
    def send(self, sql: str, rows: Sequence[Sequence[Any]]) -> Any: ...
    def transaction(self) -> contextlib.AbstractContextManager[None]: ...


class Run(Protocol):
    """Runs work on a connection of ours. See `Database`."""

    def __call__(self, work: Callable[[Connection], T], /) -> T: ...


class Rollback(Exception):
    """Undoes a `Connection.transaction()`, and leaves the connection usable."""


class Connection:
    """One connection, in autocommit mode, for one thread at a time. `connect` opens it."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.schemas: Mapping[str, str] = {}
        self.raw: Any = None
        """The driver's own connection."""
        self.socket: socket.socket | None = None
        self.deadline = math.inf
        self.asked_at = self.used_at = -math.inf
        """When its last statement was begun, and when it was last given back to its pool."""
        self.timed_out = self.in_transaction = False
        self.local_settings = ""
        """SQL that must begin all its work, if its settings hold only within a transaction."""
        self.lock_scope: str | None = None
        """Its database, if it is a lasting session on the only server, as locks and hints need."""
        self.prepared: Any = None
        self._driver_error: type[Exception] = dialect.engine.dialect.loaded_dbapi.Error
        self._connection: Any = None
        self._cursor: Any = None

    @property
    def sqlalchemy(self) -> sa.Connection:
        connection: sa.Connection = self._connection
        return connection

    def connect(self) -> None:
        dialect, engine = self.dialect, self.dialect.engine
        local, patience = dialect.embedded, dialect.connect_timeout
        self._connection = engine.connect() if local else _connect_within(engine, patience)
        self.raw = raw = self._connection.connection.dbapi_connection
        if not local:
            self._driver_fd = getattr(raw, "_sock", raw).fileno()  # PyMySQL has no public way
            self._selector, self.socket = _Selector(), _duplicate(self._driver_fd)
            self._selector.register(self.socket, selectors.EVENT_READ)
        dialect.set_up(self)
        if (address := dialect.address(raw, engine.url)) is not None:
            dialect.known_addresses.add(address)

    @contextlib.contextmanager
    def bounded(self) -> Iterator[sa.Connection]:
        """Apply the timeout to work that goes past this class's methods."""
        self.deadline = time.monotonic() + self.dialect.timeout
        try:
            yield self._connection
        finally:
            self.deadline = math.inf

    def execute(
        self,
        statement: sa.Executable | str,
        params: Params | Sequence[Params] | None = None,
        *,
        blocks_for: float = 0,
    ) -> sa.CursorResult[Any]:
        connection: sa.Connection = self._connection
        self.asked_at = time.monotonic()
        self.deadline = self.asked_at + self.dialect.timeout + blocks_for
        try:
            if isinstance(statement, str):
                return connection.exec_driver_sql(statement)
            return connection.execute(statement, params)
        finally:
            self.deadline = math.inf

    def rows(self, statement: sa.Executable | str, params: Params | None = None) -> Rows:
        return self.execute(statement, params).all()

    def send(self, sql: str, rows: Sequence[Sequence[Any]] = ((),), *, fetch: bool = False) -> Any:
        """Run the driver's own SQL for each row of values. Return the cursor, or else its rows."""
        cursor = self._cursor = self._cursor or self.raw.cursor()
        self.asked_at = time.monotonic()
        self.deadline = self.asked_at + self.dialect.timeout
        try:
            if len(rows) == 1:
                cursor.execute(sql, rows[0])
            else:
                cursor.executemany(sql, rows)
            return cursor.fetchall() if fetch else cursor
        except self._driver_error as error:
            raise sa.exc.DBAPIError.instance(None, None, error, self._driver_error) from None
        finally:
            self.deadline = math.inf

    def tuples(
        self, statement: sa.Executable, params: Params | None = None, *, keep_plan: bool = False
    ) -> Rows:
        """The driver's own rows. A flag in them may be 0 or 1.

        SQLAlchemy only compiles the statement, once. Running it too would double the cost.
        """
        schemas = self._connection.get_execution_options().get("schema_translate_map", {})
        sql, values = self.dialect.cached(compile_for_driver, statement, *schemas.items())(params)
        if keep_plan and self.prepared:
            sql, values = self.prepared.with_plan(sql, values)
        rows: Rows = self.send(sql, [values], fetch=True)
        return rows

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Joins an open transaction. Any error but `Rollback` ends it by closing the connection."""
        if self.in_transaction:
            yield
            return
        self.execute(self.dialect.begin + self.local_settings)
        self.in_transaction, end = True, "COMMIT"
        try:
            yield
        except Rollback:
            end = "ROLLBACK"
        self.in_transaction = False
        self.execute(end)

    def readable(self, timeout: float) -> bool:
        return bool(self._selector.select(timeout))

    def interrupt(self) -> None:
        """Make the call in progress fail. Any thread may do this."""
        if self.socket is not None:
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._connection is not None:
            if self.socket is None and self.in_transaction:
                with contextlib.suppress(Exception):
                    self.raw.rollback()  # or SQLite keeps its lock while an error holds a cursor
            self._connection.invalidate()  # unlike close(), it does not wait for a rollback
            self._connection.close()
        if self.socket is not None:
            self.socket.close()

    def disown(self) -> None:
        """In a forked child, let go of the parent's socket, and send nothing to the server."""
        if self.socket is None:
            return
        with contextlib.suppress(OSError), open(os.devnull, "rb") as nothing:
            if os.path.sameopenfile(self._driver_fd, self.socket.fileno()):
                os.dup2(nothing.fileno(), self._driver_fd, inheritable=False)
        self.socket.close()


def compile_for_driver(
    ours: Dialect, statement: Any, *schemas: tuple[str | None, str]
) -> Callable[[Params | None], tuple[str, Any]]:
    """Return what turns parameters into the driver's own SQL and values."""
    dialect = ours.engine.dialect
    compiled = statement.compile(
        dialect=dialect, schema_translate_map=dict(schemas), render_schema_translate=bool(schemas)
    )
    converters = {
        name: convert
        for parameter, name in compiled.bind_names.items()
        if (convert := parameter.type.dialect_impl(dialect).bind_processor(dialect))
    }

    def bind(params: Params | None) -> tuple[str, Any]:
        if compiled.post_compile_params:  # a list takes a placeholder for each of its items
            expanded = compiled.construct_expanded_state(params)
            sql, values, order = expanded.statement, expanded.parameters, expanded.positiontup
        else:
            sql, order = compiled.string, compiled.positiontup
            values = compiled.construct_params(params)
        for name, convert in converters.items():
            values[name] = convert(values[name])
        return sql, tuple(map(values.get, order)) if compiled.positional else values

    return bind


def _connect_within(engine: sa.Engine, timeout: float) -> sa.Connection:
    """On a thread: a host's engine may have no connect timeout, and eventlet ignores it."""
    attempt: futures.Future[sa.Connection] = futures.Future()

    def connect() -> None:
        try:
            attempt.set_result(engine.connect())
        except Exception as error:
            attempt.set_exception(error)

    try:
        threading.Thread(target=connect, name="mistral_sched-connect", daemon=True).start()
    except RuntimeError:  # the interpreter is exiting
        connect()
    if not futures.wait([attempt], min(timeout, threading.TIMEOUT_MAX)).done:
        attempt.add_done_callback(lambda late: None if late.exception() else late.result().close())
        raise TimeoutError(f"no answer in {timeout:g} s (store_timeout)")
    return attempt.result()


def _duplicate(fd: int) -> socket.socket:
    """The driver may close its own descriptor, and the number be reused."""
    # Wrapping a descriptor may switch it to non-blocking, which the driver would see too.
    blocking = os.get_blocking(fd)
    duplicate = socket.socket(fileno=os.dup(fd))
    os.set_blocking(fd, blocking)
    return duplicate


class Pool(ForkAware):
    """At most `size` connections, with a watchdog thread for as long as any is open."""

    def __init__(self, dialect: Dialect, size: int) -> None:
        self._dialect = dialect
        self._size = size
        self._timeout = dialect.timeout
        self._inherited: list[Connection] = []
        self._reset()
        self._watch_forks()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._freed = threading.Condition(self._lock)
        self._emptied = threading.Condition(self._lock)
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._watched = False
        self._paused = False

    def acquire(self) -> Connection:
        with self._lock:
            is_full = len(self._busy) >= self._size or self._paused
            if is_full and not self._freed.wait_for(self._has_room, self._timeout):
                raise TimeoutError(f"no connection came free in {self._timeout:g} s")
            while self._idle:
                conn = self._idle.pop()
                if not (
                    conn.socket and time.monotonic() - conn.used_at > _FRESH and conn.readable(0)
                ):
                    break
                conn.close()  # as its server has
            else:
                conn = Connection(self._dialect)
            if not self._watched:
                threading.Thread(
                    target=self._watch, name="mistral_sched-watchdog", daemon=True
                ).start()
                self._watched = True
            self._busy.add(conn)
            return conn

    def release(self, conn: Connection, *, reusable: bool) -> None:
        with self._lock:
            self._busy.discard(conn)
            self._freed.notify()
            if reusable:
                conn.used_at = time.monotonic()
                self._idle.append(conn)
            else:
                conn.close()
            if self._paused:
                self._emptied.notify_all()

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()
            self._emptied.notify_all()

    def _has_room(self) -> bool:
        return len(self._busy) < self._size and not self._paused

    def _watch(self) -> None:
        with self._lock:
            while self._busy or self._idle:
                self._emptied.wait(min(self._timeout / 10, 1))
                now = time.monotonic()
                for conn in self._busy:
                    if now > conn.deadline:
                        conn.timed_out = True
                        conn.interrupt()
                while self._idle and now - self._idle[0].used_at > MAX_IDLE:
                    self._idle.pop(0).close()
            self._watched = False

    def _before_fork(self) -> None:
        with self._lock:
            self._paused = True
            if not self._dialect.embedded:
                give_up_at = time.monotonic() + FORK_WAITS
                while any(c.raw is None for c in self._busy) and time.monotonic() < give_up_at:
                    self._emptied.wait(0.005)
                return
            self._emptied.wait_for(lambda: not self._busy, 2 * self._timeout)
        self.close()  # or a child would inherit the record of locks that it lacks

    def _after_fork_in_parent(self) -> None:
        with self._lock:
            self._paused = False
            self._freed.notify_all()

    def _after_fork_in_child(self) -> None:
        for conn in (*self._idle, *self._busy):
            conn.disown()
            self._inherited.append(conn)  # kept, so that no finalizer ever runs
        self._reset()
