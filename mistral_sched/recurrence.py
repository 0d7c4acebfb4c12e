"""When a recurring job ticks."""

from __future__ import annotations

import reprlib
from datetime import datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from mistral_sched.errors import InvalidJob

_MAX_CRON_LENGTH = 1000
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


def is_ambiguous(cron: str) -> bool:
    """Whether `cron` has six fields. Programs disagree on which is the extra one."""
    return len(cron.split()) == 6


class Recurrence(NamedTuple):
    name: str
    cron: str | None
    every: float | None
    timezone: str
    catch_up: bool

    def same_times(self, other: Recurrence) -> bool:
        return (self.cron, self.every, self.timezone) == (other.cron, other.every, other.timezone)

    def next_after(self, now: float, last: float) -> float:
        """The first tick after `now`. Intervals count from the tick at `last`, and so never drift.

        Raises:
            InvalidJob: The expression or the zone is bad, or unknown to this host.
        """
        zone = self._zone()
        if self.every is not None:
            return last + (max(now - last, 0) // self.every + 1) * self.every
        now = max(now, last)
        try:
            if not isinstance(self.cron, str) or len(self.cron) > _MAX_CRON_LENGTH:
                raise ValueError(f"it must be text of at most {_MAX_CRON_LENGTH} characters")
            ticks = CronSim(_NICKNAMES.get(self.cron, self.cron), datetime.fromtimestamp(now, zone))
            # In the second pass of a repeated hour, a fixed time of the first comes up again.
            return next(time for tick in ticks if (time := tick.timestamp()) > now)
        except (CronSimError, ValueError, StopIteration) as error:
            raise InvalidJob(
                f"cron {reprlib.repr(self.cron)} is invalid: {str(error) or 'it never matches'}. "
                "Give minute, hour, day of month, month and day of week, as in '30 2 * * mon-fri'"
            ) from None

    def _zone(self) -> ZoneInfo:
        try:
            return ZoneInfo(str.__str__(self.timezone))  # a Path would load, and not be stored
        except (KeyError, ValueError, TypeError, OSError):
            raise InvalidJob(
                f"timezone {reprlib.repr(self.timezone)} is unknown; "
                "give an IANA name, such as Europe/Oslo"
            ) from None
