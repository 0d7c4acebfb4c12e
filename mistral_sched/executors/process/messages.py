"""What an engine and its child say to each other, and the socket that carries it."""

from __future__ import annotations

import contextlib
import io
import pickle
import socket
import struct
import sys
import threading
from typing import Any, NamedTuple

from mistral_sched.calls.encoding import Encoded
from mistral_sched.config.settings import Settings
from mistral_sched.records import Failure, Job

_LENGTH = struct.Struct("!Q")
_MAX_EXCEPTION = 65536


class LogSetUp(NamedTuple):
    levels: dict[str, int]
    handlers: set[str]


class SetUp(NamedTuple):
    """The first message. It is answered by `Ready`."""

    settings: Settings
    argv: list[str]
    main: dict[str, str]
    """The module's `name`, or else the `path`, of the engine's `__main__`."""
    logs: LogSetUp
    hooks: dict[str, bytes]
    """Each is pickled by itself, because loading it may need `__main__`, or may fail."""
    path: tuple[str, ...] = ()
    """`sys.path`, as it is when the child starts."""


class Ready(NamedTuple):
    error: str | None = None


class Start(NamedTuple):
    """Asks the child to run a job, and is answered by `Ended`."""

    job: Job
    headers: dict[str, str]
    """What the engine's listeners return from `headers` during this attempt."""
    lateness: float


class Started(NamedTuple):
    """A job with a limit is about to run its function's first line."""


class Stop(NamedTuple):
    timed_out: bool


class Completed(NamedTuple):
    """The job has called `complete`, so its row may vanish."""


class Progress(NamedTuple):
    job_id: str
    text: str | None


class Logged(NamedTuple):
    record: dict[str, Any]
    handled: set[str]
    """The handlers that have had it in the child."""


class PackedException(NamedTuple):
    """What a job raised in a child, on its way to the engine's log and listeners."""

    module: str
    name: str
    text: str
    pickled: bytes

    @classmethod
    def of(cls, error: BaseException) -> PackedException:
        text, pickled = "", b""
        with contextlib.suppress(Exception):
            text = str(error)[:_MAX_EXCEPTION]
            pickled = pickle.dumps(error)
        module = str(type(error).__module__).replace("__mp_main__", "__main__")
        small = len(pickled) < _MAX_EXCEPTION
        return cls(module, type(error).__name__, text, pickled if small else b"")

    def unpack(self, traceback: str) -> BaseException:
        """A copy of the exception, or else a stand-in with the same name and text."""
        cause = ChildTraceback(f"\n{traceback}")
        with contextlib.suppress(Exception):
            copy = _Unpickler(io.BytesIO(self.pickled)).load()
            if isinstance(copy, BaseException) and str(copy) == self.text:
                copy.__cause__ = cause
                return copy
        error: Exception = type(self.name, (Exception,), {"__module__": self.module})(self.text)
        error.__cause__ = cause
        return error


class ChildTraceback(Exception):
    """Frames cannot leave a process. This is the exception's cause, and holds them as text."""


class _Unpickler(pickle.Unpickler):
    """Imports nothing, because a job's modules may be what the engine is kept safe from."""

    def find_class(self, module: str, name: str) -> Any:
        if module not in sys.modules:
            raise pickle.UnpicklingError(module)
        return super().find_class(module, name)


class Ended(NamedTuple):
    failure: Failure | None
    result: Encoded
    told_to_stop: bool
    conflicted: bool
    left_open: bool
    used_scheduler: bool
    memory: int
    exception: PackedException | None
    left_running: bool | None
    """Whether a thread or a process that it started goes on. None unless it was stopped."""


class Channel:
    """Any thread may send, and one may receive."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._sending = threading.Lock()
        self._received = bytearray()

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        with self._sending:
            self.socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self) -> object:
        """Raises EOFError at the end, or TimeoutError as the socket does, which loses nothing."""
        data, start = self._received, _LENGTH.size
        while len(data) < start or len(data) < (end := start + _LENGTH.unpack_from(data)[0]):
            if not (more := self.socket.recv(65536)):
                raise EOFError
            data += more
        message = pickle.loads(data[start:end])
        del data[:end]
        return message
