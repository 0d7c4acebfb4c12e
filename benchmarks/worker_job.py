"""The job that remote workers run. It notes in a file that it started, where and when."""

import functools
import os
import struct
import time

STARTS = "BENCHMARK_STARTS"
RECORD = struct.Struct("iid")


@functools.cache
def _file() -> int:
    return os.open(os.environ[STARTS], os.O_WRONLY | os.O_APPEND)


def work(number: int, seconds: float) -> None:
    os.write(_file(), RECORD.pack(number, os.getpid(), time.time()))
    if seconds:
        time.sleep(seconds)


def count(number: int) -> None:
    """CPU-bound. It reports when it ends."""
    sum(range(5_000_000))
    work(number, 0)
