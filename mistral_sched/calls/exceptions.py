"""Copies an exception, with its stack and its causes, but with none of the job's variables."""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import pickle
import sys
import traceback
from collections.abc import Iterator
from types import FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple

_MAX_SIZE = 65536
_MAX_FRAMES = 200
_MAX_LINKED = 20
_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())  # new in Python 3.11


class PackedException(NamedTuple):
    """It can be pickled, and so can leave a child process."""

    module: str
    name: str
    text: str
    pickled: bytes
    frames: list[tuple[str, str, str, int]]
    """The module, file, function and line of each."""
    cause: PackedException | None
    context: PackedException | None
    members: list[PackedException]

    @classmethod
    def of(cls, error: BaseException, seen: set[int] | None = None) -> PackedException:
        seen = set() if seen is None else seen
        seen.add(id(error))

        def linked(other: BaseException | None) -> PackedException | None:
            is_wanted = id(other) not in seen and len(seen) < _MAX_LINKED
            return cls.of(other, seen) if other is not None and is_wanted else None

        text, pickled = "", b""
        with contextlib.suppress(Exception):
            text = getattr(error, "message", "") if isinstance(error, _GROUP) else str(error)
            pickled = pickle.dumps(error)
        frames = [
            (_module(frame.f_globals.get("__name__")), code.co_filename, code.co_name, line or 0)
            for frame, line in traceback.walk_tb(error.__traceback__)
            for code in [frame.f_code]
        ]
        members = getattr(error, "exceptions", ()) if isinstance(error, _GROUP) else ()
        return cls(
            _module(type(error).__module__),
            type(error).__qualname__,
            text[:_MAX_SIZE],
            pickled if len(pickled) < _MAX_SIZE else b"",
            frames[-_MAX_FRAMES:],
            linked(error.__cause__),
            None if error.__suppress_context__ else linked(error.__context__),
            [*filter(None, map(linked, members))],
        )

    def unpack(self) -> BaseException:
        error = self._copy()
        assign = functools.partial(BaseException.__setattr__, error)  # its class may be frozen
        assign("__context__", self.context and self.context.unpack())
        if self.cause:
            assign("__cause__", self.cause.unpack())
        stack = None
        for *place, line in reversed(self.frames):
            stack = TracebackType(stack, _frame_at(*place, line), -1, line)
        assign("__traceback__", stack)
        return error

    def _copy(self) -> BaseException:
        """If it cannot be copied, a stand-in with the same name and text."""
        if self.members:
            group: BaseException = _GROUP(self.text, [each.unpack() for each in self.members])
            if self.module == "builtins":
                return group
            base: type = type(group)
            return _stand_in(self.module, self.name, base)(*group.args)
        with contextlib.suppress(Exception):
            error = _Unpickler(io.BytesIO(self.pickled)).load()
            if isinstance(error, BaseException) and str(error) == self.text:
                return error
        return _stand_in(self.module, self.name)(self.text)


def class_name(kind: type) -> str:
    """As a traceback gives it."""
    module = _module(kind.__module__)
    return (
        kind.__qualname__ if module in ("builtins", "__main__") else f"{module}.{kind.__qualname__}"
    )


def _module(name: object) -> str:
    return "__main__" if name == "__mp_main__" else str(name)


@functools.lru_cache(256)
def _stand_in(module: str, name: str, base: type = Exception) -> type[BaseException]:
    return type(name.rpartition(".")[2], (base,), {"__module__": module, "__qualname__": name})


def _never_run() -> Iterator[None]:
    yield


@functools.lru_cache(1024)
def _frame_at(module: str, file: str, function: str, line: int) -> FrameType:
    """A generator that has not started has a frame, which leads back to no caller."""
    code = _never_run.__code__.replace(co_filename=file, co_name=function, co_firstlineno=line)
    frame: FrameType = FunctionType(code, {"__name__": module})().gi_frame
    return frame


class _Unpickler(pickle.Unpickler):
    """Imports nothing, because a job's modules may be what the engine is kept safe from."""

    def find_class(self, module: str, name: str) -> Any:
        if module not in sys.modules:
            raise pickle.UnpicklingError(module)
        return super().find_class(module, name)
