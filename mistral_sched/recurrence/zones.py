"""Goes between time zones and the names that are stored for them."""

from __future__ import annotations

import contextlib
import re
import reprlib
from datetime import timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, available_timezones

from mistral_sched.errors import InvalidJob

_OFFSET = re.compile(r"([+-])([01][0-9]|2[0-3]):([0-5][0-9])")
_ETC_HOURS = range(-12, 15)
_REMEDY = "give an IANA name, such as Europe/Oslo, or its ZoneInfo"


def load_zone(name: str) -> tzinfo:
    try:
        if offset := _OFFSET.fullmatch(name):
            size = timedelta(hours=int(offset[2]), minutes=int(offset[3]))
            return timezone(-size if offset[1] == "-" else size)
        return ZoneInfo(str.__str__(name))
    except (KeyError, ValueError, TypeError, OSError):
        raise _unknown(name) from None


def zone_name(zone: object) -> str:
    """The name under which every engine finds `zone`."""
    name = _name_in(zone) if isinstance(zone, tzinfo) else zone
    if not isinstance(name, str):
        raise _unknown(zone)
    with contextlib.suppress(InvalidJob):
        loaded = load_zone(name)
        return name if isinstance(loaded, ZoneInfo) else _offset_name(loaded)
    wanted = name.strip().replace(" ", "_").lower()
    for known in available_timezones():
        if known.lower() == wanted:
            return known
    raise _unknown(zone)


def _name_in(zone: tzinfo) -> str:
    for attribute in ("key", "zone", "_filename"):  # of zoneinfo, pytz and dateutil
        if isinstance(name := getattr(zone, attribute, None), str):
            return name.rpartition("zoneinfo/")[2]
    return _offset_name(zone)


def _offset_name(zone: tzinfo) -> str:
    try:
        offset, label = zone.utcoffset(None), zone.tzname(None)
    except (NotImplementedError, AttributeError, TypeError):
        offset = label = None
    if offset is None or offset % timedelta(minutes=1):
        raise _unknown(zone)
    if label and not label.startswith("UTC"):  # as from datetime.now().astimezone()
        raise InvalidJob(
            f"timezone {reprlib.repr(label)} is a fixed offset, which would not follow daylight "
            f"saving; {_REMEDY}"
        )
    if not offset:
        return "UTC"
    hours, minutes = divmod(abs(offset) // timedelta(minutes=1), 60)
    east = offset > timedelta(0)
    if not minutes and (hours if east else -hours) in _ETC_HOURS:
        return f"Etc/GMT{'-' if east else '+'}{hours}"  # these names have the opposite sign
    return f"{'+' if east else '-'}{hours:02}:{minutes:02}"


def _unknown(zone: object) -> InvalidJob:
    return InvalidJob(f"timezone {reprlib.repr(zone)} is unknown; {_REMEDY}")
