"""Lets the conformance kit's jobs reach the test's journal from a child process."""

import contextlib
import threading
from multiprocessing.connection import Client
from multiprocessing.connection import Listener as Server
from operator import attrgetter

import mistral_sched
from mistral_sched.testing.conformance import jobs


@contextlib.contextmanager
def served(journal, address):
    """Yield a listener for the engines."""
    with Server(address) as server:

        def answer(connection):
            with contextlib.suppress(EOFError, OSError), connection:
                while True:
                    method, args = connection.recv()
                    connection.send(attrgetter(method)(journal)(*args))

        def accept():
            with contextlib.suppress(OSError):
                while True:
                    threading.Thread(target=answer, args=[server.accept()], daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()
        yield _Bridge(address)


class _Bridge(mistral_sched.Listener):
    def __init__(self, address):
        self._address = address

    def for_child(self):
        return self

    def __setstate__(self, state):
        jobs.journal = _Remote(Client(state["_address"]), [])


class _Remote:
    def __init__(self, connection, path):
        self._connection, self._path = connection, path

    def __getattr__(self, name):
        return _Remote(self._connection, [*self._path, name])

    def __call__(self, *args):
        self._connection.send((".".join(self._path), args))
        return self._connection.recv()
