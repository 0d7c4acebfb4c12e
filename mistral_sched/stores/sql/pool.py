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
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

import sqlalchemy as sa

from mistral_sched.errors import SchedulerError
from mistral_sched.forking import ForkAware

DRIVER_ERRORS = (sa.exc.DBAPIError, OSError, UnicodeError)
MAX_IDLE = 60.0
_FRESH = 0.0005

Params = Mapping[str, Any]
Rows = Sequence[Sequence[Any]]
Rewrite = Callable[["Connection", str, Any], tuple[str, Any]]
"""Gives quicker SQL and values, with the same effect, for a connection of ours."""

# poll() needs no descriptor of its own and has no limit on their numbers; eventlet removes it.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Server(Protocol):
    """What a connection needs to know of its database. `dialects.base.Dialect` says more."""

    embedded: ClassVar[bool]
    survives_fork: ClassVar[bool]
    engine: sa.Engine
    timeout: float
    connect_timeout: float
    own_addresses: set[Hashable]
    cached: Callable[..., Any]

    def fileno(self, raw: Any) -> int | None: ...
    def set_up(self, conn: Connection) -> None: ...
    def address(self, raw: Any, url: sa.URL) -> Hashable | None: ...
    def begin(self, conn: Connection) -> None: ...
    def translate(self, error: Exception, conn: Connection | None) -> SchedulerError: ...


class AnyConnection(Protocol):
    """What statements are run on: a `Connection` of ours, or a caller's transaction."""

    @property
    def schemas(self) -> Mapping[str, str]:
        """Where each table is, if the connection's settings are not ours to choose."""

    def execute(self, statement: sa.Executable, params: Params | None = None) -> Any: ...
    def tuples(
        self, statement: sa.Executable, params: Params | None = None, rewrite: Rewrite | None = None
    ) -> Rows: ...
    def send(self, sql: str, rows: Sequence[Sequence[Any]]) -> Any: ...
    def transaction(self) -> AbstractContextManager[None]: ...


class Rollback(Exception):
    """Undoes a `Connection.transaction()`, and leaves the connection usable."""


class Connection:
    """One connection, in autocommit mode. It is opened on first use, by one thread at a time."""

    def __init__(self, dialect: Server) -> None:
        self.schemas: Mapping[str, str] = {}
        self.timeout = dialect.timeout
        self.deadline = math.inf
        self.timed_out = False
        self.used_at = time.monotonic()
        self.asked_at = -math.inf
        """When the last statement was begun."""
        self.needs_transaction = False
        """Whether its settings hold only within a transaction, as behind a pooler."""
        self.can_prepare = False
        self.uses = Counter[str]()
        self.prepared: dict[str, str] = {}
        """For each statement that its session keeps, the SQL that runs it."""
        self.raw: Any = None
        """The driver's own connection, once there is one."""
        self._dialect = dialect
        self._driver_error: type[Exception] = dialect.engine.dialect.loaded_dbapi.Error
        self._connection: sa.Connection | None = None
        self._cursor: Any = None
        self._driver_fd = -1
        self._socket: socket.socket | None = None
        self._selector = _Selector()
        self.in_transaction = False

    @property
    def sqlalchemy(self) -> sa.Connection:
        return self._connection or self.connect()

    def connect(self) -> sa.Connection:
        if self._connection is None:
            engine, patience = self._dialect.engine, self._dialect.connect_timeout
            local = self._dialect.embedded
            self._connection = engine.connect() if local else _connect_within(engine, patience)
            self.raw = self._connection.connection.dbapi_connection
            fd = self._dialect.fileno(self.raw)
            if fd is not None:
                # A duplicate, because the driver may close its own and the number be reused.
                self._driver_fd, self._socket = fd, _duplicate(fd)
                self._selector.register(self._socket, selectors.EVENT_READ)
            self._dialect.set_up(self)
            if (address := self._dialect.address(self.raw, engine.url)) is not None:
                self._dialect.own_addresses.add(address)
        return self._connection

    def execute(
        self,
        statement: sa.Executable | str,
        params: Params | Sequence[Params] | None = None,
        *,
        blocks_for: float = 0,
    ) -> sa.CursorResult[Any]:
        connection = self._connection or self.connect()
        self.asked_at = time.monotonic()
        self.deadline = self.asked_at + self.timeout + blocks_for
        try:
            if isinstance(statement, str):
                return connection.exec_driver_sql(statement)
            return connection.execute(statement, params)
        finally:
            self.deadline = math.inf

    def send(self, sql: str, rows: Sequence[Sequence[Any]]) -> Any:
        """Run the driver's own SQL for each row of values, and return the driver's cursor."""
        if self._cursor is None:
            self.connect()
            self._cursor = self.raw.cursor()
        cursor = self._cursor
        self.asked_at = time.monotonic()
        self.deadline = self.asked_at + self.timeout
        try:
            if len(rows) == 1:
                cursor.execute(sql, rows[0])
            else:
                cursor.executemany(sql, rows)
        except self._driver_error as error:
            raise sa.exc.DBAPIError.instance(None, None, error, self._driver_error) from None
        finally:
            self.deadline = math.inf
        return cursor

    @contextlib.contextmanager
    def bounded(self) -> Iterator[None]:
        """Apply the timeout to work that goes to `sqlalchemy` directly."""
        self.deadline = time.monotonic() + self.timeout
        try:
            yield
        finally:
            self.deadline = math.inf

    def rows(self, statement: sa.Executable | str, params: Params | None = None) -> Rows:
        return self.execute(statement, params).all()

    def tuples(
        self, statement: sa.Executable, params: Params | None = None, rewrite: Rewrite | None = None
    ) -> Rows:
        """The driver's own rows. A flag in them may be 0 or 1.

        SQLAlchemy only compiles the statement, once. Running it too would double the cost.
        """
        schemas = self.sqlalchemy.get_execution_options().get("schema_translate_map", {})
        sql, values = self._dialect.cached(compile_for_driver, statement, *schemas.items())(params)
        if rewrite:
            sql, values = rewrite(self, sql, values)
        cursor = self.send(sql, [values])
        try:
            rows: Rows = cursor.fetchall()
        except self._driver_error as error:  # SQLite does its work as the rows are read
            raise sa.exc.DBAPIError.instance(None, None, error, self._driver_error) from None
        return rows

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Joins an open transaction. Any error but `Rollback` ends it by closing the connection."""
        if self.in_transaction:
            yield
            return
        self._dialect.begin(self)
        self.in_transaction, end = True, "COMMIT"
        try:
            yield
        except Rollback:
            end = "ROLLBACK"
        self.in_transaction = False
        self.execute(end)

    def readable(self, timeout: float) -> bool:
        return self._socket is not None and bool(self._selector.select(timeout))

    def keep_alive(self) -> None:
        """Probe each second. After a failover or a reboot, only a probe shows the loss."""
        self.connect()
        if self._socket is None:
            return
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in (("TCP_KEEPIDLE", 1), ("TCP_KEEPINTVL", 1), ("TCP_KEEPCNT", 60)):
            with contextlib.suppress(AttributeError, OSError):  # not on every system or socket
                self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def was_closed(self) -> bool:
        """One that answered a moment ago is not looked at, which would cost a thread switch."""
        is_fresh = time.monotonic() - self.used_at <= _FRESH
        return not (is_fresh or self._socket is None) and bool(self._selector.select(0))

    def interrupt(self) -> None:
        """Make the call in progress fail. Any thread may do this."""
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._connection is not None:
            if self._socket is None and self.in_transaction:
                with contextlib.suppress(Exception):
                    self.raw.rollback()  # or SQLite keeps its lock while an error holds a cursor
            self._connection.invalidate()  # unlike close(), it does not wait for a rollback
            self._connection.close()
        if self._socket is not None:
            self._socket.close()

    def disown(self) -> None:
        """In a forked child, let go of the parent's socket, and send nothing to the server."""
        if self._socket is None:
            return
        with contextlib.suppress(OSError), open(os.devnull, "rb") as nothing:
            if os.path.sameopenfile(self._driver_fd, self._socket.fileno()):
                os.dup2(nothing.fileno(), self._driver_fd, inheritable=False)
        self._socket.close()


def compile_for_driver(
    server: Server, statement: Any, *schemas: tuple[str | None, str]
) -> Callable[[Params | None], tuple[str, Any]]:
    """Return what turns parameters into the driver's own SQL and values."""
    dialect = server.engine.dialect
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
    # Wrapping a descriptor may switch it to non-blocking, which the driver would see too.
    blocking = os.get_blocking(fd)
    duplicate = socket.socket(fileno=os.dup(fd))
    os.set_blocking(fd, blocking)
    return duplicate


class Pool(ForkAware):
    """At most `size` connections, with a watchdog thread for as long as any is open."""

    def __init__(self, dialect: Server, size: int) -> None:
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
            while self._idle and self._idle[-1].was_closed():
                self._idle.pop().close()
            conn = self._idle.pop() if self._idle else Connection(self._dialect)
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
        if not self._dialect.survives_fork:
            with self._lock:
                self._paused = True
                self._emptied.wait_for(lambda: not self._busy, 2 * self._timeout)
            self.close()

    def _after_fork_in_parent(self) -> None:
        with self._lock:
            self._paused = False
            self._freed.notify_all()

    def _after_fork_in_child(self) -> None:
        for conn in (*self._idle, *self._busy):
            conn.disown()
            self._inherited.append(conn)  # kept, so that no finalizer ever runs
        self._reset()
