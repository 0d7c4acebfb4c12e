"""Named pipes in a folder beside a SQLite file, one set for each engine.

The kernel carries what is written to a pipe, and closes a dead process's end of it. It needs no
shared process ids or network, so it works between containers.

Pipes are read and written through `io.FileIO`, which never waits: eventlet's `os.write` would.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import stat
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

SUPPORTED = getattr(os, "mkfifo", None) in os.supports_dir_fd

_TRIES = 3
_PAUSE = 0.01


class PipeFolder:
    """The folder exists only while it has pipes. Links in it are never followed."""

    def __init__(self, database: str) -> None:
        self._database = Path(os.path.realpath(database))  # as SQLite places its own side files
        self.path = Path(f"{self._database}-engines")

    def create(self, name: str) -> io.FileIO:
        """Make a pipe, and return both of its ends as one file."""
        for _ in range(_TRIES - 1):
            # A peer may be removing the folder, or have yet to set its permissions.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                return self._create(name)
            time.sleep(_PAUSE)
        return self._create(name)

    def _create(self, name: str) -> io.FileIO:
        database = self._database.stat()
        writers = database.st_mode & 0o222
        readers = database.st_mode & 0o444
        with contextlib.suppress(FileExistsError):
            self.path.mkdir(0o700)
            with self._opened() as folder:
                inherited = os.fstat(folder).st_mode & stat.S_ISGID
                _share(folder, database, inherited | writers | readers | readers >> 2)
        # It gets its name once it is open, or a peer could take it for a dead engine's.
        draft = f"{uuid.uuid4().hex}.new"
        with self._opened() as folder, contextlib.ExitStack() as undo:
            undo.callback(self.remove, draft)
            os.mkfifo(draft, 0o600, dir_fd=folder)
            pipe = undo.enter_context(_open(folder, draft, os.O_RDWR))
            _share(pipe.fileno(), database, writers | writers << 1)
            os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            undo.pop_all()
        return pipe

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError), self._opened() as folder:
            os.unlink(name, dir_fd=folder)
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def names(self, suffix: str) -> list[str]:
        with contextlib.suppress(OSError), self._opened() as folder:
            return _names(folder, suffix)
        return []

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def broadcast(self, suffix: str, message: bytes) -> None:
        """Write to each pipe that has room. A short message is written whole or not at all."""
        with contextlib.suppress(OSError), self._opened() as folder:
            for name in _names(folder, suffix):
                # As a reader too, so that the engine's death cannot send us SIGPIPE.
                with contextlib.suppress(OSError), _open(folder, name, os.O_RDWR) as pipe:
                    pipe.write(message)

    def reader(self, name: str) -> io.FileIO:
        """It reads as empty once the pipe has no writer, and as None until then."""
        with self._opened() as folder:
            return _open(folder, name, os.O_RDONLY)

    def lacks_writer(self, name: str) -> bool:
        """False if in doubt."""
        with contextlib.suppress(OSError), self.reader(name) as pipe:
            return pipe.read(1) == b""
        return False

    def lacks_reader(self, name: str) -> bool:
        """False if in doubt."""
        try:
            with self._opened() as folder:
                _open(folder, name, os.O_WRONLY).close()
        except OSError as error:
            return error.errno == errno.ENXIO
        return False

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        folder = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            yield folder
        finally:
            os.close(folder)


def _names(folder: int, suffix: str) -> list[str]:
    return [name for name in os.listdir(folder) if name.endswith(suffix)]


def _open(folder: int, name: str, access: int) -> io.FileIO:
    descriptor = os.open(name, access | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=folder)
    if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(f"{name} is not a pipe")
    return io.FileIO(descriptor, "r+")


def _share(descriptor: int, database: os.stat_result, mode: int) -> None:
    """Let in the database's users, whatever our own user and umask."""
    with contextlib.suppress(OSError):  # only root may give a file away
        os.fchown(descriptor, database.st_uid if os.geteuid() == 0 else -1, database.st_gid)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, mode)
