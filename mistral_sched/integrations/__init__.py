"""Adapters to host frameworks. Each imports its framework, and nothing else imports them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Have a failed import say what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}; install the extra mistral-sched[{extra}]", name=error.name
        ) from error
