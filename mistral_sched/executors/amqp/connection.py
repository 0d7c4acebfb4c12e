"""A connection to a broker on which every wait is bounded. Recovery is left to its user."""

from __future__ import annotations

import contextlib
import math
import selectors
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mistral_sched.executors.broker import BrokerUnavailable

Host = Callable[..., Any]
"""Makes a `kombu.Connection`, given further arguments for it."""

_REST_OF_MESSAGE = 0.02
_HEADER_FRAME, _BEFORE_PROPERTIES = 2, 12


def speaks_amqp(connection: Any) -> bool:
    return getattr(connection.get_transport_cls(), "driver_name", None) == "py-amqp"


class Connector:
    """Connects to the first host that answers, beginning with the one that did last time."""

    def __init__(self, hosts: Sequence[Host], timeout: float) -> None:
        self._hosts = hosts
        self._timeout = timeout
        self._first = 0

    def connect(self, *, heartbeats: bool = True) -> BrokerConnection:
        heartbeat = min(math.ceil(self._timeout), 600) if heartbeats else 0
        problems = []
        for index in (*range(self._first, len(self._hosts)), *range(self._first)):
            connection = self._hosts[index](connect_timeout=self._timeout, heartbeat=heartbeat)
            try:
                opened = BrokerConnection(connection, self._timeout)
            except BrokerUnavailable as error:
                problems.append(str(error))
            else:
                self._first = index
                return opened
        raise BrokerUnavailable("; ".join(problems))


class BrokerConnection:
    """For one thread. It is broken once it has raised."""

    def __init__(self, connection: Any, timeout: float) -> None:
        self.broken = False
        self._connection = connection
        self._timeout = timeout
        self._where = connection.as_uri()  # with the password hidden
        self._sent = 0
        self._unconfirmed: set[int] = set()
        self._refusal: str | None = None
        self._amqp = None
        with self.guard():
            connection.ensure_connection(max_retries=0, reraise_as_library_errors=False)
            if speaks_amqp(connection):
                self._amqp = connection.connection
                self._amqp.sock.settimeout(timeout)
                self._amqp.on_inbound_frame = _without_bad_properties(self._amqp.on_inbound_frame)
            self.channel = connection.channel()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Use `channel` within this. kombu's errors have no common base."""
        try:
            yield
        except Exception as error:
            self.broken = True
            with contextlib.suppress(Exception):
                self._connection.collect()
            if isinstance(error, TimeoutError):
                problem = f"did not answer in {self._timeout:g} s (broker_timeout)"
            else:
                problem = f"failed: {error or type(error).__name__}"
            raise BrokerUnavailable(f"the broker at {self._where} {problem}") from error

    def close(self) -> None:
        if not self.broken:
            with contextlib.suppress(BrokerUnavailable), self.guard():
                self._connection.release()
            self.broken = True

    def keep_alive(self) -> None:
        if self._amqp:
            self._amqp.heartbeat_tick()

    # Sending.

    def ask_for_confirms(self) -> None:
        if self._amqp:
            self.channel.confirm_select()
            self.channel.events["basic_ack"].add(self._on_ack)
            self.channel.events["basic_nack"].add(self._on_nack)
            self.channel.events["basic_return"].add(self._on_return)

    @contextlib.contextmanager
    def confirming(self, count: int) -> Iterator[None]:
        """Publish so many messages in the block. They share one wait for their confirms."""
        self._unconfirmed = set(range(self._sent + 1, self._sent + count + 1))
        self._sent += count
        yield
        deadline = time.monotonic() + self._timeout
        while self._amqp and self._unconfirmed and not self._refusal:
            self._amqp.drain_events(timeout=max(deadline - time.monotonic(), 0.001))
        if self._refusal:
            raise RuntimeError(self._refusal)

    def _on_ack(self, tag: int, multiple: bool) -> None:
        if multiple:
            self._unconfirmed = {other for other in self._unconfirmed if other > tag}
        self._unconfirmed.discard(tag)

    def _on_nack(self, *_: object) -> None:
        self._refusal = "it rejected a message; the queue may be at its length limit"

    def _on_return(self, *_: object) -> None:
        self._refusal = "it could not route a message; the queue may have been deleted"

    # Receiving.

    def receive(self, seconds: float, self_pipe: SelfPipe) -> None:
        """Wait for the broker or the self_pipe, and then deliver all that has come."""
        amqp = self._amqp
        assert amqp is not None
        decrypted = getattr(amqp.sock, "pending", lambda: 0)
        with selectors.DefaultSelector() as selector:
            selector.register(amqp.sock, selectors.EVENT_READ)
            selector.register(self_pipe.reader, selectors.EVENT_READ)
            selector.select(0 if decrypted() else seconds)
            selector.unregister(self_pipe.reader)
            self_pipe.drain()
            with contextlib.suppress(TimeoutError):  # it was only a heartbeat
                while decrypted() or selector.select(0):
                    amqp.drain_events(timeout=_REST_OF_MESSAGE)
        self.keep_alive()


def _without_bad_properties(on_frame: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Strip the properties that py-amqp cannot decode, or their message would return for ever."""

    def handle(frame: tuple[int, int, bytes]) -> bool:
        try:
            return on_frame(frame)
        except Exception:
            kind, channel, payload = frame
            if kind != _HEADER_FRAME:
                raise
            return on_frame((kind, channel, payload[:_BEFORE_PROPERTIES] + bytes(2)))

    return handle


class SelfPipe:
    """Lets any thread end a wait in `BrokerConnection.receive`."""

    def __init__(self) -> None:
        self.reader, self._writer = socket.socketpair()
        self.reader.setblocking(False)
        self._writer.setblocking(False)

    def wake_up(self) -> None:
        with contextlib.suppress(OSError):  # it is full of wake-ups already, or closed
            self._writer.send(b"!")

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self.reader.recv(4096)

    def close(self) -> None:
        self.reader.close()
        self._writer.close()
