"""Reads a rate as an API's documentation states it: "10/s", "100 per minute", "5/10s"."""

from __future__ import annotations

import re

from ..errors import ConfigurationError
from . import values

_SECONDS_IN = {
    name: seconds
    for names, seconds in (
        ("ms msec millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
    )
    for name in names.split()
}

#: A comma is taken only between thousands. Anywhere else it may be meant as a decimal point.
_NUMBER = r"[1-9]\d{0,2}(?:[,_]\d{3})+ | (?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_RATE = re.compile(
    rf"""
    (?P<starts>{_NUMBER}) \s* (?:(?:req|request|call)s?\s*)?
    (?: (?:/|per) \s* (?P<periods>{_NUMBER})? \s* (?P<unit>[a-z]*) )?
    """,
    re.VERBOSE | re.ASCII,
)


def seconds_between_starts(rate: object) -> float:
    """A rate without a unit is per second, as in Celery's ``rate_limit``."""
    found = _RATE.fullmatch(str(rate).strip().lower())
    if found and (unit := found["unit"] or "s") in _SECONDS_IN:
        starts = float(found["starts"].replace(",", ""))
        period = float((found["periods"] or "1").replace(",", "")) * _SECONDS_IN[unit]
        if starts and 0 < period / starts <= values.LONGEST:
            return period / starts
    raise ConfigurationError(
        "a lock's rate must be a number above 0 per second, minute, hour, day or week, "
        f'such as "10/s", "100/minute", "1000/day" or "5/10s", not {rate!r}'
    )
