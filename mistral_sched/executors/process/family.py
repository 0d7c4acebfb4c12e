"""Ends a child together with the processes that it has started.

The process that the engine starts forks at once. The fork is the child, which runs jobs. The
original stays behind as its guard: on Linux it inherits every orphan below it, so no double fork,
new session or crash hides a process from it. It exits once the child and those processes are gone.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import resource
import signal
import struct
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

_LINUX = sys.platform == "linux"
_PR_SET_CHILD_SUBREAPER = 36
_MARK = struct.Struct("?qq")

KILL = b"k"
"""What the engine writes to the guard."""
KILL_WITH_LAST_ATTEMPT = b"a"


class _Process(NamedTuple):
    pid: int
    session: int
    start_tick: int
    is_zombie: bool


class Family:
    """Tells the processes of the current attempt from those that earlier jobs left running."""

    def __init__(self) -> None:
        self._mark = mmap.mmap(-1, _MARK.size)  # the child writes it, and the guard reads it
        self._guard = os.getpid()
        self._condemned = False

    def begin_attempt(self) -> None:
        """A process's start time is kept in ticks of 10 ms. Within a tick, pids give the order."""
        if _LINUX:
            tick = int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))
            _MARK.pack_into(self._mark, 0, True, tick, _last_pid())

    def end_attempt(self) -> None:
        """Spare what the attempt has detached."""
        self._mark[0] = False

    def attempt_left_processes(self) -> bool:
        if not _LINUX:
            return True  # there is no telling
        child = os.getpid()
        return any(
            each.pid != child and self._is_the_attempts(each) and not each.is_zombie
            for each in _children_of(child, self._guard)
        )

    def _is_the_attempts(self, process: _Process) -> bool:
        unfinished, *began = _MARK.unpack_from(self._mark)
        return (unfinished or self._condemned) and [process.start_tick, process.pid] > began

    def fork_child(self, lifeline: int, channel: int) -> None:
        """Return in the child. The guard kills it when the engine writes to `lifeline`, or dies."""
        if _LINUX:
            with contextlib.suppress(ImportError):
                import ctypes

                ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the engine may ignore it
        watched, held = os.pipe()
        if child := os.fork():
            os.close(channel)
            self._guard_child(child, lifeline)
        os.close(held)
        os.close(lifeline)
        os.setsid()
        _die_with(watched)

    def _guard_child(self, child: int, lifeline: int) -> NoReturn:
        def kill_when_told() -> None:
            self._condemned = os.read(lifeline, 1) == KILL_WITH_LAST_ATTEMPT
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL)

        # A supervisor may signal every process of a service, and the engine may want to drain.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT, signal.SIGHUP))
        threading.Thread(target=kill_when_told, daemon=True).start()
        while (ended := os.wait())[0] != child:
            pass
        with contextlib.suppress(OSError):
            os.killpg(child, signal.SIGKILL)
        while self._kill_orphans(session=child):  # each round leaves us the next generation
            pass
        _exit_as(ended[1])

    def _kill_orphans(self, session: int) -> bool:
        killed = []
        for each in _children_of(self._guard):
            if each.session == session or self._is_the_attempts(each):
                with contextlib.suppress(PermissionError):  # it runs as another user
                    os.kill(each.pid, signal.SIGKILL)
                    killed.append(each.pid)
        for pid in killed:
            os.waitpid(pid, 0)
        return bool(killed)


def _last_pid() -> int:
    try:
        with open("/proc/sys/kernel/ns_last_pid", "rb", buffering=0) as file:
            return int(file.read(32))
    except OSError:
        return 0


def _children_of(*parents: int) -> Iterator[_Process]:
    for path in Path("/proc").glob("[0-9]*") if _LINUX else ():
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            stat = (path / "stat").read_bytes().rpartition(b")")[2].split()
            if int(stat[1]) in parents:
                yield _Process(int(path.name), int(stat[3]), int(stat[19]), stat[0] == b"Z")


def _exit_as(wait_status: int) -> NoReturn:
    """The engine reads the child's fate from the guard's."""
    if (code := os.waitstatus_to_exitcode(wait_status)) < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # keep the child's own core file
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        signal.raise_signal(-code)
    os._exit(code)


def _die_with(pipe: int) -> None:
    """Have Linux kill this process group when the other end of a pipe is closed.

    It needs no thread here, so it works while a job holds the interpreter lock.
    """
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
