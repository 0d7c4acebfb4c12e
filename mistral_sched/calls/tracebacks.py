"""Reads a stored error."""

from __future__ import annotations

import re

# The first line after a frame that is not indented, or in an exception group only by its margin.
_RAISED = re.compile(r'^(  \| |)  File ".*\n(?:\1 .*\n)*\1(\S.*)', re.MULTILINE)


def headline(error: str) -> str:
    """The line that names the last exception raised; if there is no traceback, the first line."""
    raised = _RAISED.findall(error)
    return str(raised[-1][1]) if raised else error.strip().partition("\n")[0]
