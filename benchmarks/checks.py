"""What a trial must pass before it has a figure."""

from __future__ import annotations

import collections


class BenchmarkError(Exception):
    """A trial did not run as it should, so it has no figure."""


def check_exactly_once(scheduled: list[int], started: list[int]) -> None:
    counts = collections.Counter(started)
    lost = sum(number not in counts for number in scheduled)
    extra = len(started) - (len(scheduled) - lost)
    if lost or extra:
        raise BenchmarkError(f"of {len(scheduled)} jobs, {lost} never ran and {extra} ran again")
