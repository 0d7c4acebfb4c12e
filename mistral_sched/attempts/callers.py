"""Where a job's call is made. It is the one step of an attempt that differs between executors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from mistral_sched.attempts.run import Run
from mistral_sched.calls.invocation import Invoker
from mistral_sched.records import Call, Failure

if TYPE_CHECKING:
    import asyncio


class Crashed(Failure):
    """What the job ran in has died under it."""


class Caller(Protocol):
    kills: bool
    """Whether a call that is told to stop is sure to end soon."""

    def preload(self, call: Call) -> None:
        """Import what the call needs. `call` reports any failure."""

    def call(self, run: Run, call: Call) -> Failure | None:
        """Make the call, and wait for it. Pass on `run.should_stop`."""


class ThreadCaller:
    """Calls in this thread. A coroutine is run on `loop`, or else on a new loop of its own."""

    kills = False

    def __init__(self, invoker: Invoker, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self.preload = invoker.preload
        self._invoker = invoker
        self._loop = loop

    def call(self, run: Run, call: Call) -> Failure | None:
        if self._loop:
            run.cancel_on_stop = True
        return self._invoker.invoke(call, run, self._loop)
