"""The copy of an exception that leaves a child process."""

import builtins
import dataclasses
import pickle
import threading
import traceback

import pytest

from mistral_sched.calls.exceptions import PackedException


class Unpicklable(Exception):
    def __init__(self, text):
        super().__init__(text)
        self.lock = threading.Lock()


def throw(error):
    raise error


def caught(function, *args):
    try:
        function(*args)
    except BaseException as error:
        return error


def with_a_cause():
    raise ValueError("outer") from caught(throw, Unpicklable("inner"))


def with_a_context():
    try:
        throw(KeyError("inner"))
    finally:
        throw(OSError(2, "outer"))


def with_no_context():
    try:
        throw(KeyError("inner"))
    except KeyError:
        raise ValueError from None


def in_a_circle():
    error, other = caught(throw, ValueError()), caught(throw, KeyError())
    error.__cause__, other.__cause__ = other, error
    raise error


def in_a_group():
    if not hasattr(builtins, "ExceptionGroup"):
        throw(ValueError("Python 3.10 has no groups"))
    raise builtins.ExceptionGroup("two", [caught(with_a_cause), caught(throw, Unpicklable("a"))])


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    pass


def frozen():
    raise Frozen from caught(with_a_cause)


def in_a_group_of_our_own():
    ours = type("Batch", (getattr(builtins, "ExceptionGroup", Exception),), {})
    raise ours("one", [caught(with_a_cause)])


def copied(error):
    return pickle.loads(pickle.dumps(PackedException.of(error))).unpack()


def printed(error):
    """Without the marks under a line, which need the frame's bytecode."""
    lines = "".join(traceback.format_exception(error)).splitlines()
    return [line for line in lines if line.strip(" |^~")]


@pytest.mark.parametrize(
    "function",
    [
        with_a_cause,
        with_a_context,
        with_no_context,
        in_a_circle,
        in_a_group,
        frozen,
        in_a_group_of_our_own,
    ],
)
def test_a_copy_prints_as_the_original(function):
    error = caught(function)
    assert printed(copied(error)) == printed(error)


def recurse():
    recurse()


def test_a_copy_is_bounded():
    error = caught(recurse)
    for _ in range(100):
        error, error.__cause__ = caught(recurse), error
    assert len(pickle.dumps(PackedException.of(error))) < 200_000
