"""Names a key, and loads a backend. Keys must equal celery-once's character for character."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from kombu.utils.imports import symbol_by_name

from ...errors import ConfigurationError


def queue_once_key(
    name: str, kwargs: Mapping[str, Any], restrict_to: Iterable[str] | None = None
) -> str:
    """Gives ``qo_add_a-1_b-2``, for example. With ``restrict_to``, only those arguments count."""
    names = kwargs if restrict_to is None else set(restrict_to)
    return "_".join(["qo", name, *kwargs_to_list({each: kwargs[each] for each in names})])


def kwargs_to_list(kwargs: Mapping[str, Any]) -> list[str]:
    """A value goes through ``str()``, so 7 and "7" give the same key."""
    return [f"{name!s}-{force_string(kwargs[name])!s}" for name in sorted(kwargs)]


def force_string(value: Any) -> Any:
    """Turns each dict in the value into text that does not depend on the order of its items."""
    if isinstance(value, list):
        return list(map(force_string, value))
    if not isinstance(value, dict):
        return value
    # celery-once's keys lack any brace at the ends of an item, such as the last one of a set.
    items = (f"{key!r}: {force_string(value[key])!r}".strip("{}") for key in sorted(value))
    return f"{{{', '.join(items)}}}"


def backend_class(config: Mapping[str, Any]) -> Any:
    """The class that the ``ONCE`` setting names. For one of celery-once's own it gives the one
    here, so the setting can stay as it is, and celery-once need not be installed."""
    path = config.get("backend")
    try:
        return symbol_by_name(re.sub(r"^celery_once(?=\.)", __package__, path or ""))
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ConfigurationError(f"cannot load ONCE['backend'], {path!r}: {error}") from error


def import_backend(config: Mapping[str, Any]) -> Any:
    return backend_class(config)(config.get("settings", {}))
