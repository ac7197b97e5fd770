"""Reads how long a pause is to last, in the forms in which operators and HTTP servers give that."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from email.utils import parsedate_to_datetime

from ..config.values import LONGEST
from ..errors import ConfigurationError

Duration = float | str | bytes | timedelta | datetime

_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def with_unit(text: str) -> float | None:
    """The seconds in a text such as ``"90"``, ``"90s"`` or ``"1.5h"``; None for any other text."""
    found = re.fullmatch(r"(\d+\.?\d*) ?([smhd]?)", text.strip().lower())
    return float(found[1]) * _SECONDS_IN[found[2]] if found else None


def seconds_to_pause(value: Duration | None, now: datetime) -> float | None:
    """Reads the ``seconds`` of ``pause()``. Returns None for a pause without an end, and 0 for a
    time that has passed: a server's ``Retry-After`` may have, by the time that it is read.
    """
    if value is None or value == math.inf:
        return None
    seconds = _seconds(value, now)
    if math.isnan(seconds):
        raise ConfigurationError(
            'seconds must be a number, a timedelta, a text such as "90" or "15m", an HTTP date, or '
            f"a datetime with a time zone, not {value!r}"
        )
    if seconds > LONGEST:
        raise ConfigurationError(
            f"seconds must be at most ten years, not {value!r}. If that is a Unix time, subtract "
            "time.time(). To pause until resume(), give None."
        )
    return max(seconds, 0)


def _seconds(value: Duration, now: datetime) -> float:
    """The seconds from ``now`` that the value stands for, or NaN if it cannot be read."""
    if isinstance(value, bytes):
        value = value.decode("latin-1")
    if isinstance(value, str):
        if (seconds := with_unit(value)) is not None:
            return seconds
        with suppress(ValueError, OverflowError):
            date = parsedate_to_datetime(value)
            # An HTTP date is in UTC, although one of its three formats does not say so.
            value = date if date.tzinfo else date.replace(tzinfo=timezone.utc)
    if isinstance(value, datetime):
        return value.timestamp() - now.timestamp() if value.tzinfo else math.nan
    if isinstance(value, timedelta):
        return value.total_seconds()
    with suppress(TypeError, ValueError, OverflowError):
        return math.nan if isinstance(value, bool) else float(value)
    return math.nan
