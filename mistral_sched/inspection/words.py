"""Values as people read them, and as JSON."""

from __future__ import annotations

import dataclasses
import json
from datetime import datetime
from typing import Any

_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))
_ID_DIGITS = 6


def duration(seconds: float) -> str:
    for size, unit in _UNITS:
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    value, unit = (seconds, "s") if seconds >= 1 else (seconds * 1000, "ms")
    return f"{value:.{int(value < 10)}f} {unit}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def label(name: str, node_id: str | None) -> str:
    """A name that no other node has."""
    return f"{name}#{node_id[-_ID_DIGITS:]}" if node_id else name


def to_json(value: object, indent: int | None = None) -> str:
    """All ASCII, so that no job's text can drive a terminal."""
    return json.dumps(value, default=_plain, indent=indent)


def _plain(value: Any) -> object:
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds")
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
