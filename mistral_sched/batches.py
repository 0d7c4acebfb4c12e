"""Splits work into batches."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
ByColumn = dict[str, list[Any]]
"""Rows, as the values of each column."""


def batched(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """The items in order, at most `size` in each batch. No batch is empty."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def transposed(names: Sequence[str], rows: Iterable[Iterable[Any]]) -> ByColumn:
    """Not `zip(*rows)`, whose iterator for each row would keep the garbage collector busy."""
    values: list[Any] = functools.reduce(operator.iadd, rows, [])
    width = len(names)
    return {name: values[place::width] for place, name in enumerate(names)}
