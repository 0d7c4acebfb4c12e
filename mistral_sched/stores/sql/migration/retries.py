"""Starts a migration over while locks are in its way."""

from __future__ import annotations

import contextlib
import logging
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import sqlalchemy as sa

from mistral_sched.errors import StoreUnavailable

LOG = logging.getLogger(__name__)
T = TypeVar("T")

PATIENCE = 60.0
PAUSE = 1.0
"""At least this long between tries, in which the writers that queued behind one catch up."""


class Busy(Exception):
    """Another transaction was in the way."""


@contextlib.contextmanager
def busy_if(is_conflict: Callable[[BaseException], bool]) -> Iterator[None]:
    try:
        yield
    except sa.exc.DBAPIError as error:
        if is_conflict(error.orig or error):
            raise Busy from error
        raise


def patiently(attempt: Callable[[], T], location: str) -> T:
    give_up_at = None
    while True:
        try:
            return attempt()
        except Busy:
            give_up_at = give_up_at or time.monotonic() + PATIENCE
            if time.monotonic() >= give_up_at:
                raise StoreUnavailable(
                    f"cannot change the schema of {location}: another transaction has kept the "
                    f"scheduler's tables locked for {PATIENCE:g} s; end it, and run this again"
                ) from None
        LOG.info("Another transaction holds a lock that the migration needs; trying again")
        time.sleep(PAUSE * random.uniform(1, 2))
