"""Finds text as people see it in JSON, which is stored without spaces and in ASCII."""

from __future__ import annotations

import functools
import json
import re

_QUOTE = re.compile(r'(?<!\\)(")')
_NOT_ASCII = re.compile(r"[^\0-~]")


@functools.lru_cache(32)
def spellings(text: str) -> tuple[str, ...]:
    """The ways in which stored JSON may spell this text, in lower case.

    It may be part of a string's value, or of the JSON as it is shown. Then it may begin either
    outside a string or inside one.
    """
    found = []
    for cased in {text, text.lower(), text.upper(), text.title()}:  # an escape has no case
        shown = _NOT_ASCII.sub(lambda char: json.dumps(char[0])[1:-1], cased)
        found += [json.dumps(cased)[1:-1], shown]
        if any(mark in text for mark in '":,[]{}'):
            found += [_compact(shown, 0), _compact(shown, 2)]
    return tuple(sorted({each.lower() for each in found if each}))


def contains(text: str, plain: tuple[str | None, ...], encoded: tuple[str | None, ...]) -> bool:
    """Whether any of the plain texts, or of those in JSON, has `text` in it."""
    return any(text.lower() in each.lower() for each in plain if each) or any(
        spelling in each.lower() for each in encoded if each for spelling in spellings(text)
    )


def _compact(text: str, first_outside: int) -> str:
    parts = _QUOTE.split(text)
    parts[first_outside::4] = ["".join(part.split()) for part in parts[first_outside::4]]
    return "".join(parts)
