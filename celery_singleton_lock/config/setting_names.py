"""The names of the app's settings, and the spellings of them that Celery would not find.

Celery finds a setting under its lower-case name, and in an app with a namespace also under that:
``CELERY_SINGLETON_LOCK_URL``. It knows the old upper-case names only of its own settings.

Another spelling is refused rather than read. Workers of an earlier release ignore it, so reading it
would put the locks of a fleet in two places during an upgrade.
"""

from __future__ import annotations

import re
from typing import Any

from ..errors import ConfigurationError
from . import option_names

_PREFIX = "singleton_lock_"
NAMES = tuple(
    _PREFIX + name
    for name in ("url", "options", "prefix", "ttl", "headers", "allow_eviction", "holding_queues")
)
#: This setting is celery-singleton's, although it has this library's prefix.
_FOREIGN = "singleton_lock_expiry"


def spelt_for(conf: Any, name: str) -> str:
    """A setting's name as this app's configuration would have it."""
    prefix = conf.prefix or ""
    return (prefix + name).upper() if prefix.isupper() else prefix + name


def plain_names(conf: Any) -> dict[str, str]:
    """Each key of the configuration, with its name in lower case and without a namespace."""
    keys = [key for key in list(conf) if isinstance(key, str)]  # This loads conf.prefix too.
    namespace = re.compile(f"^({re.escape(conf.prefix or 'celery_')}|celeryd?_)", re.IGNORECASE)
    return {key: namespace.sub("", key.lower()) for key in keys}


def refuse_unread(conf: Any) -> None:
    """Raises for a setting that is meant for this library, under a name that it does not read."""
    for key, name in plain_names(conf).items():
        if problem := _problem(conf, key, name):
            raise ConfigurationError(f"there is no setting {key}: {problem}")


def _problem(conf: Any, key: str, name: str) -> str | None:
    """Says what is wrong with one key, if anything. ``name`` is the key as ``plain_names`` gives
    it.
    """
    option = name.removeprefix("task_").removeprefix(_PREFIX).removeprefix("singleton_")
    # Among Django's settings, a bare ON_DUPLICATE may be the project's own.
    if option in option_names.DISTINCTIVE and key != option.upper():
        return f"{option} is a task's option. Set it in a base class, or in task_annotations"
    if not (found := re.fullmatch(r"(?:task_)?singleton_?locks?(?:_(.*))?", name)):
        return None
    value, meant = conf.get(key), _PREFIX + (found[1] or "")
    if meant in NAMES:
        if value not in (None, "") and conf.get(meant) is None and not _is_another_apps(conf, key):
            return f"this app would read it as {spelt_for(conf, meant)}. Rename it, or remove it"
    elif name != _FOREIGN and (name.startswith(_PREFIX) or isinstance(value, dict)):
        return f"use one of {', '.join(spelt_for(conf, each) for each in NAMES)}"
    return None


def _is_another_apps(conf: Any, key: str) -> bool:
    """Whether a ``CELERY_`` key belongs to another app. Apps with different namespaces can share
    one module of settings, and ``CELERY_BROKER_URL`` shows that such an app exists.
    """
    is_celerys = key.upper().startswith("CELERY_")
    has_other_namespace = (conf.prefix or "CELERY_").upper() != "CELERY_"
    return is_celerys and has_other_namespace and "CELERY_BROKER_URL" in conf
