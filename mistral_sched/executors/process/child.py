"""One child process, as its engine sees it. `mistral_sched.child` is what runs in it."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from mistral_sched.calls.invocation import Crashed
from mistral_sched.calls.loading import ImportFailed
from mistral_sched.engine.attempt import Attempt
from mistral_sched.engine.engine import Engine
from mistral_sched.errors import ConfigError
from mistral_sched.executors.process import family, logs, messages
from mistral_sched.forking import ForkAware
from mistral_sched.records import Failure
from mistral_sched.stores.sessions import Hint

LOG = logging.getLogger(__name__)

_TICK = 0.05
_START_WITHIN = 120.0
_NOTHING = object()
_COMPLETED = object()
# Only `sys` is imported before the path is set, because `-c` puts the working directory first.
_PROGRAM = """\
import sys
channel, lifeline = map(int, sys.argv[1:3])
sys.path[:] = sys.argv[3:]
from mistral_sched.executors.process.family import Family
family = Family()
family.fork_child(lifeline, channel)
import mistral_sched.child
mistral_sched.child.main(channel, family)
"""


class Child(ForkAware):
    """A `Caller`, for one thread at a time. It is a new interpreter, never a fork of ours.

    `_process` is its guard, which ends as it does. See `family`.
    """

    def __init__(self, engine: Engine, set_up: messages.SetUp, on_stop: Callable[[], None]) -> None:
        """`on_stop` is called when a job is told to stop, and so this child may soon be killed."""
        self._engine = engine
        self._settings = engine.settings
        self._on_stop = on_stop
        self._ready = self._killed = False
        self._jobs = self._memory = 0
        self._attempt: Attempt | None = None
        ours, theirs = socket.socketpair()
        watched, lifeline = os.pipe()
        self._lifeline = open(lifeline, "wb", buffering=0)  # noqa: SIM115
        self._channel = messages.Channel(ours)
        self._watch_forks()
        with theirs, open(watched, "rb", buffering=0):
            fds = (theirs.fileno(), watched)
            self._process = subprocess.Popen(
                _command(*fds),
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                start_new_session=True,
            )
        self._send(set_up._replace(path=tuple(map(str, sys.path))))

    def _after_fork_in_child(self) -> None:
        """A fork of the engine must not keep the child alive."""
        self._close_files()

    def _close_files(self) -> None:
        self._lifeline.close()
        self._channel.socket.close()

    @property
    def usable(self) -> bool:
        settings = self._settings
        return (
            not self._killed
            and self._jobs < (settings.process_max_jobs or math.inf)
            and self._memory <= (settings.process_max_memory or math.inf)
            and self._process.poll() is None
        )

    def wait_until_ready(self) -> None:
        if not self._ready:
            answer = self._wait_for_answer(_START_WITHIN)
            if not isinstance(answer, messages.Ready):
                raise ConfigError(f"a child process {self._fate()} as it started; see its stderr")
            if answer.raised_on_import:
                raise ImportFailed(answer.error) from answer.raised_on_import.unpack()
            if answer.error:
                raise ConfigError(answer.error)
            self._ready = True

    def call(self, attempt: Attempt) -> Failure | None:
        engine = self._engine
        self._jobs += 1
        lateness = engine.store.clock.earliest() - attempt.job.run_at
        self._send(messages.Start(attempt.job, engine.listeners.headers(), lateness))
        self._attempt = attempt
        try:
            ended = self._follow(attempt)
        except BaseException:
            self._kill()  # a late answer would pass for the next job's
            raise
        if not isinstance(ended, messages.Ended):
            attempt.told_to_stop = attempt.should_stop
            return Crashed(f"its process {self._fate()}")
        self._memory = ended.memory
        attempt.result, attempt.told_to_stop = ended.result, ended.told_to_stop
        attempt.conflicted, attempt.left_open = ended.conflicted, ended.left_open
        if ended.failure and ended.exception:
            attempt.exception = ended.exception.unpack()
        # The job may have ended before it heard of its timeout, and so not have looked.
        if ended.left_running or (attempt.timed_out and ended.left_running is None):
            self._kill(family.KILL_WITH_LAST_ATTEMPT)
        # Without a notifier, the jobs that it has scheduled would wait for a heartbeat.
        if ended.used_scheduler and not engine.store.notifier.listen:
            engine.on_hint(Hint.JOBS)
            engine.on_hint(Hint.HELD)
        return ended.failure

    def _follow(self, attempt: Attempt) -> object:
        """Return the child's answer, or None if it has died or was killed."""
        kill_at, is_leaving = math.inf, False
        while True:
            if attempt.leaving and not is_leaving:
                is_leaving = True
                self._send(messages.Leaving())
            until_kill = max(kill_at - time.monotonic(), 0.001)
            message = self._receive(min(until_kill, _TICK))
            if message not in (_NOTHING, _COMPLETED):
                return message
            if message is _COMPLETED:
                attempt.completed = True
                # A renewal may have found the job gone before we heard why.
                if attempt.lost and not attempt.timed_out:
                    attempt.lost, attempt.should_stop = False, attempt.job.cancelled
            if kill_at == math.inf and attempt.should_stop:
                kill_at = time.monotonic() + self._settings.kill_grace
                self._send(messages.Stop(attempt.timed_out))
                self._on_stop()
            elif time.monotonic() >= kill_at:
                self._engine.throttle.warn(
                    LOG, "Job %s has not stopped within kill_grace, and is killed", attempt.job.id
                )
                return None

    def _wait_for_answer(self, patience: float) -> object:
        give_up_at = time.monotonic() + patience
        while (message := self._receive(_TICK)) is _NOTHING:
            if time.monotonic() > give_up_at:
                self._kill()
        return message

    def _receive(self, timeout: float) -> object:
        """The next message that is not for the log, or `_NOTHING` yet, or None at the end."""
        dead = self._process.poll() is not None  # what it has forked may keep the socket open
        try:
            self._channel.socket.settimeout(timeout)
            message = self._channel.receive()
        except TimeoutError:
            return None if dead else _NOTHING
        except (EOFError, OSError):
            return None
        if isinstance(message, messages.Logged):
            logs.handle(message)
            return _NOTHING
        if isinstance(message, messages.Started) and self._attempt:
            self._attempt.note_start()
            return _NOTHING
        if isinstance(message, messages.Stepped) and self._attempt:
            self._attempt.note_step()
            return _NOTHING
        if isinstance(message, messages.Progress):
            if self._attempt and self._attempt.job.id == message.job_id:  # it may outlast its job
                self._attempt.progress = message.text
            return _NOTHING
        return _COMPLETED if isinstance(message, messages.Completed) else message

    def _send(self, message: object) -> None:
        try:
            self._channel.socket.settimeout(_START_WITHIN)
            self._channel.send(message)
        except TimeoutError:
            self._kill()
        except OSError:
            pass  # it has died, which the next `_receive` finds

    def _fate(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):  # its socket closes a moment earlier
            self._process.wait(_TICK)
        self._kill()
        if (status := self._process.returncode) >= 0:
            return f"exited with status {status}"
        names = {known.value: known.name for known in signal.Signals}
        return f"was killed by {names.get(-status, 'a signal')} (signal {-status})"

    def _kill(self, order: bytes = family.KILL) -> None:
        if not self._killed:
            self._killed = True
            if not self._ready:  # there may be no guard yet to listen
                self._process.kill()
            elif self._process.poll() is None:
                with contextlib.suppress(OSError):
                    self._lifeline.write(order)
            self._process.wait()

    def close(self) -> None:
        """The child has `kill_grace` to run its exit handlers."""
        with contextlib.suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_WR)
        self._wait_for_answer(self._settings.kill_grace)
        self._kill()
        self._close_files()


def _command(channel: int, lifeline: int) -> list[str]:
    """Starts an interpreter like the engine's."""
    # The engine may have put a directory first after it had imported the standard library.
    library = Path(os.__file__).parent
    first = [str(library), str(library / "lib-dynload")]
    path = sorted(map(str, sys.path), key=lambda entry: entry not in first)
    return [sys.executable, *_flags(), "-c", _PROGRAM, str(channel), str(lifeline), *path]


def _flags() -> list[str]:
    # What multiprocessing passes on. It leaves out -u, and most of -X.
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    for name, value in sys._xoptions.items():
        flags += ["-X", name if value is True else f"{name}={value}"]
    return [*flags, "-u"] if getattr(sys.__stdout__, "write_through", False) else flags
