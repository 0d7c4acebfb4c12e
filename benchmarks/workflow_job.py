"""What every contender's workflows do. Each notes when it has its result, and what that is."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from benchmarks import job


class End(NamedTuple):
    number: int
    at: float
    value: Any


ends: list[End] = []
may_return = threading.Event()
"""Ours removes a job's steps with the job, so a job stays until its steps have been counted."""


def double(number: int) -> int:
    """A step, a child, or the plain job beside a child."""
    job.starts.append((number, time.time()))
    return 2 * number


def end(number: int, value: object = None) -> None:
    ends.append(End(number, time.time(), value))


def take_steps(first: int, since: float, until: float, step: Callable[[int], int]) -> None:
    """A job that starts late has no results, which fails the trial."""
    results: list[int] = []
    if (lead := since - time.time()) > 0:
        time.sleep(lead)
        while not results or time.time() < until:
            results.append(step(first + len(results)))
    end(first, results)
    may_return.wait()


async def take_steps_async(
    first: int, since: float, until: float, step: Callable[[int], Awaitable[int]]
) -> None:
    results: list[int] = []
    if (lead := since - time.time()) > 0:
        await asyncio.sleep(lead)
        while not results or time.time() < until:
            results.append(await step(first + len(results)))
    end(first, results)
    while not may_return.is_set():
        await asyncio.sleep(0.05)


async def double_async(number: int) -> int:
    return double(number)
