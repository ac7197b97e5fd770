"""Reads option values as people write them: ``"30"`` from the environment, or ``"Join"``."""

from __future__ import annotations

import math
import re
from datetime import timedelta
from typing import Any

from ..errors import ConfigurationError

LONGEST = timedelta(days=3650).total_seconds()
#: In seconds. A lease must be long enough for the heartbeat to renew it a few times.
SHORTEST_LEASE = 0.5

_FLAGS = {"true": True, "yes": True, "on": True, "1": True}
_FLAGS |= {"false": False, "no": False, "off": False, "0": False, "": False}


def seconds(name: str, value: Any, least: float = 0) -> float:
    try:
        number = value.total_seconds() if isinstance(value, timedelta) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not least <= number <= LONGEST:
        raise ConfigurationError(
            f"{name} must be a number of seconds or a timedelta, "
            f"from {least:g} s to ten years, not {value!r}"
        )
    return number


def is_infinity(value: object) -> bool:
    return str(value).strip().lower() in ("inf", "infinity")


def choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    word = str(value).strip().lower()
    if word not in choices:
        listed = ", ".join(map(repr, choices))
        raise ConfigurationError(f"{name} must be one of {listed}, not {value!r}")
    return word


def flag(name: str, value: object) -> bool:
    try:
        return _FLAGS[str(value).strip().lower()]
    except KeyError:
        raise ConfigurationError(f"{name} must be true or false, not {value!r}") from None


def header_names(name: str, value: object) -> tuple[str, ...] | None:
    """Reads a list, or the text of one: ``"tenant, org"``, ``"tenant org"`` or ``'["tenant"]'``.

    Returns None if the setting is unset, blank, "none" or "null". An empty tuple makes no header
    count, which merges the calls of different tenants, so blank text does not give that.
    """
    items = re.split(r"\s", value) if isinstance(value, str) else value
    if items is None:
        return None
    if not isinstance(items, (list, tuple, set, frozenset)) or not all(
        isinstance(item, str) for item in items
    ):
        raise ConfigurationError(f'{name} must be a list of header names, such as ["tenant"]')
    if "".join(items).lower() in ("none", "null") or (items and not "".join(items).strip()):
        return None
    parts = [part.strip() for item in items for part in re.split(r"""[][(){},;"']""", item)]
    if any("*" in part for part in parts):
        raise ConfigurationError(
            f"{name} takes no pattern: name each header. While it is unset, all of them count"
        )
    return tuple(dict.fromkeys(filter(None, parts)))
