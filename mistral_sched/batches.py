"""Splits work into batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def batched(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """The items in order, at most `size` in each batch. No batch is empty."""
    return [items[start : start + size] for start in range(0, len(items), size)]
