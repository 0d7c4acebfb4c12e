"""Waits for a condition, instead of for time to pass."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(predicate: Callable[[], T], timeout: float = 30, message: object = None) -> T:
    """Return the first truthy result of `predicate()`, or fail after `timeout` seconds.

    `message` says what was awaited; it may be a function, called only on failure.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (result := predicate()):
        if time.monotonic() >= deadline:
            awaited = message() if callable(message) else message or predicate
            raise AssertionError(f"gave up after {timeout:g} s: {awaited} (last saw {result!r})")
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    return result
