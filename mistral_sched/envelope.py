"""The stored form of a job's request context, which carries the listeners' headers too."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

_HEADERS, _CONTEXT = "mistral_sched.headers", "mistral_sched.context"
_OPENING = f'{{"{_HEADERS}"'


def wrap(saved: Any, headers: Mapping[str, str]) -> Any:
    """With no headers the context is stored bare, as Mistral's own schedulers expect it."""
    return {_HEADERS: headers, _CONTEXT: saved} if headers or _is_envelope(saved) else saved


def context_in(stored: Any) -> Any:
    return stored.get(_CONTEXT) if _is_envelope(stored) else stored


def headers_in(text: str | None) -> dict[str, str]:
    try:
        return dict(json.loads(text)[_HEADERS]) if text and text.startswith(_OPENING) else {}
    except (ValueError, TypeError, RecursionError):
        return {}


def _is_envelope(value: Any) -> bool:
    return type(value) is dict and _HEADERS in value
