"""Reads a text file line by line, in bounded memory."""

from __future__ import annotations

import io
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from mistral_sched.cli.output import CommandError

_INVISIBLE = "\ufeff\u200b\x1a"  # a BOM, which `cat` may leave anywhere; a zero-width space; Ctrl-Z
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def place(path: str, line: int) -> str:
    return f"{'standard input' if path == '-' else path}, line {line}"


def read_lines(
    path: str, comments: tuple[str, ...] = (), *, longest: int = 2**20, remedy: str = "shorten it"
) -> Iterator[str]:
    """The lines of a file, or of standard input for "-", with no space at their ends.

    A line that begins with one of `comments` comes out empty, so it may be in any encoding.
    """
    try:
        data = sys.stdin.buffer if path == "-" else Path(path).expanduser().open("rb")
        with io.BufferedReader(data) as buffer:  # type: ignore[type-var]
            text = io.TextIOWrapper(buffer, json.detect_encoding(buffer.peek()), "surrogateescape")
            for number, raw in enumerate(iter(lambda: text.readline(longest + 1), ""), 1):
                if len(raw) > longest:
                    raise CommandError(
                        f"{place(path, number)}: has over {longest:,} characters; {remedy}"
                    )
                line = raw.rstrip("\n").strip(_INVISIBLE).rstrip()
                if line.lstrip().startswith(comments):
                    line = ""
                if _NOT_TEXT.search(line):
                    raise CommandError(
                        f"{place(path, number)}: is not UTF-8; save the file as that"
                    )
                yield line
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise CommandError(f"cannot read {path}: it is not text; save it as UTF-8") from None
