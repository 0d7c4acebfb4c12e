"""Text files, however an editor or a shell saved them."""

from __future__ import annotations

import codecs
import re
import sys
from pathlib import Path

from mistral_sched.cli.parsing import CommandError

_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # as from PowerShell's `>`
_LINE_END = re.compile(r"\r*\n|\r")  # not splitlines(): JSON allows U+2028 within a string
_INVISIBLE = "\ufeff\u200b\x1a"  # a BOM, which `cat` may leave anywhere; a zero-width space; Ctrl-Z
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def place(path: str, line: int) -> str:
    return f"{'standard input' if path == '-' else path}, line {line}"


def read_lines(path: str, comments: tuple[str, ...] = ()) -> list[str]:
    """The lines of a file, or of standard input for "-", with no space at their ends.

    A line that begins with one of `comments` may be in any encoding.
    """
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
        if data.startswith(_UTF16):
            data = data.decode("utf-16").encode()
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise CommandError(f"cannot read {path}: it is not text") from None
    text = data.decode(errors="surrogateescape")
    lines = [line.strip(_INVISIBLE).rstrip() for line in _LINE_END.split(text)]
    for number, line in enumerate(lines, 1):
        if _NOT_TEXT.search(line) and not line.lstrip().startswith(comments):
            raise CommandError(f"{place(path, number)}: is not UTF-8; save the file as that")
    return lines
