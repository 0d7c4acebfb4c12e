"""What a trial must pass before it has a figure."""

from __future__ import annotations

import collections
from collections.abc import Callable


class BenchmarkError(Exception):
    """A trial did not run as it should, so it has no figure."""


def check_exactly_once(scheduled: list[int], started: list[int]) -> None:
    counts = collections.Counter(started)
    lost = sum(number not in counts for number in scheduled)
    extra = len(started) - (len(scheduled) - lost)
    if lost or extra:
        raise BenchmarkError(f"of {len(scheduled)} jobs, {lost} never ran and {extra} ran again")


def check_count(what: str, found: object, expected: int) -> None:
    if found != expected:
        raise BenchmarkError(f"there should be {expected} {what}, but there are {found}")


def check_doubled(numbers: list[int], results: list[object]) -> None:
    check_count("results", len(results), len(numbers))
    for number, result in zip(numbers, results, strict=True):
        if result != 2 * number:
            raise BenchmarkError(f"the result for {number} is {result!r}, not {2 * number}")


def check_in_order(started: list[int], key_of: Callable[[int], str]) -> None:
    """The jobs of each key must have started in the order of their numbers."""
    latest: dict[str, int] = {}
    for number in started:
        key = key_of(number)
        if number < latest.get(key, number):
            raise BenchmarkError(f"job {latest[key]} of {key} started before job {number}")
        latest[key] = number
