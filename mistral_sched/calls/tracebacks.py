"""Writes an exception as text, and reads that again."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterable
from types import TracebackType
from typing import Any

# The first line after a frame that is not indented, or in an exception group only by its margin.
_RAISED = re.compile(r'^(  \| |)  File ".*\n(?:\1 .*\n)*\1(\S.*)', re.MULTILINE)
_HEADING = "Traceback (most recent call last):\n"
_MAX_STACKS = 256


class _Stack(traceback.StackSummary):
    """Its lines are kept, since finding and marking the source is nearly all of the cost."""

    lines: list[str]

    def format(self, **_: Any) -> list[str]:
        return self.lines


_stacks: dict[object, _Stack] = {}


def formatted(error: BaseException) -> str:
    """As `traceback.format_exception`. In a storm of failures, few stacks come again and again."""
    whole = traceback.TracebackException(
        type(error), error, error.__traceback__, limit=0, compact=True
    )
    parts = [(whole, error)]
    for shown, raised in parts:
        shown.stack = _stack(raised.__traceback__)
        if shown.__cause__ and raised.__cause__ is not None:
            parts.append((shown.__cause__, raised.__cause__))
        if shown.__context__ and raised.__context__ is not None:
            parts.append((shown.__context__, raised.__context__))
        if members := getattr(shown, "exceptions", None):
            parts += zip(members, getattr(raised, "exceptions", ()), strict=False)
    lines: Iterable[str] = whole.format()
    if len(parts) == 1 and whole.stack:  # the same text, without a pass over each line to indent it
        lines = [_HEADING, *whole.stack.format(), *whole.format_exception_only()]
    return "".join(lines).rstrip()


def _stack(first: TracebackType | None) -> _Stack:
    places, step = [], first
    while step:
        code = step.tb_frame.f_code
        places.append((code.co_filename, code.co_name, step.tb_lineno, step.tb_lasti))
        step = step.tb_next
    if (stack := _stacks.get(key := tuple(places))) is None:
        summary = traceback.extract_tb(first)
        stack = _Stack(summary[:1])  # an empty one gets no heading
        stack.lines = summary.format()
        if len(_stacks) >= _MAX_STACKS:
            _stacks.clear()
        _stacks[key] = stack
    return stack


def shortened(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    half = length // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"


def headline(error: str) -> str:
    """The line that names the last exception raised; if there is no traceback, the first line."""
    raised = _RAISED.findall(error)
    return str(raised[-1][1]) if raised else error.strip().partition("\n")[0]
