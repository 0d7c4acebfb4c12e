"""Printing. Whoever schedules a job chooses its text, so none of it may drive the terminal."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from mistral_sched.inspection.display import to_json

_PASSWORD = re.compile(r"(://[^\s:/]*:).*@")


class CommandError(Exception):
    """The command could not do what was asked. The message says why, in one line."""


def escape(text: str) -> str:
    """Spell out control characters, line breaks among them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def escape_lines(text: str) -> str:
    """Keep line breaks, but indent what follows, so that it cannot pass for a line of ours."""
    return "\n    ".join(map(escape, text.split("\n")))


def hide_passwords(text: str) -> str:
    return _PASSWORD.sub(r"\1***@", text)


def complain(message: str) -> None:
    # A usage error quotes the command line, where a URL may be.
    print("mistral-sched:", hide_passwords(escape(message)), file=sys.stderr)


def print_json(value: object) -> None:
    print(to_json(value, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [headings, *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def print_fields(fields: Mapping[str, object]) -> None:
    width = max(map(len, fields)) + 1
    for name, value in fields.items():
        print(f"{name}:".ljust(width), _cell(value))


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.getLogger("alembic").setLevel(logging.WARNING)


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_lines(super().format(record))


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds")
    return "-" if value is None else escape(str(value))
