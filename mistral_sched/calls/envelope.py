"""The stored form of a job's request context, which carries the listeners' headers too."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from mistral_sched.records import Secret
from mistral_sched.typed.values import to_text

_HEADERS, _CONTEXT = "mistral_sched.headers", "mistral_sched.context"
_OPENING = f'{{"{_HEADERS}"'


def dump(saved: Any, headers: Mapping[str, str]) -> Secret:
    """A dict keeps its shape, so that Mistral's own schedulers can read it after a rollback."""
    is_dict = type(saved) is dict
    if not headers and not (is_dict and _HEADERS in saved):
        return Secret(to_text(saved))
    keeps_shape = is_dict and _HEADERS not in saved and _CONTEXT not in saved
    return Secret(to_text({_HEADERS: headers, **(saved if keeps_shape else {_CONTEXT: saved})}))


def context_in(stored: Any) -> Any:
    if type(stored) is not dict or _HEADERS not in stored:
        return stored
    return stored.get(_CONTEXT, {name: stored[name] for name in stored if name != _HEADERS})


def headers_in(text: str | None) -> dict[str, str]:
    try:
        return dict(json.loads(text)[_HEADERS]) if text and text.startswith(_OPENING) else {}
    except (ValueError, TypeError, RecursionError):
        return {}


def with_header(text: str | None, name: str, value: str) -> Secret:
    return dump(context_in(json.loads(text or "null")), headers_in(text) | {name: value})
