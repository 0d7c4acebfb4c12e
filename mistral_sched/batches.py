"""Splits work into batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def batched(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """The items in order, at most `size` in each batch. No batch is empty."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def transposed(rows: Iterable[Iterable[T]], width: int) -> list[list[T]]:
    """Not `zip(*rows)`, whose iterator for each row would keep the garbage collector busy."""
    values = list(itertools.chain.from_iterable(rows))
    return [values[place::width] for place in range(width)]
