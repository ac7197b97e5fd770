"""The names of a task's options, and which of them a wrong name was meant to be."""

from __future__ import annotations

from difflib import get_close_matches
from typing import Any

NAMES = (
    "unique_on",
    "on_duplicate",
    "min_interval",
    "debounce",
    "max_wait",
    "locks",
    "lock_ttl",
    "max_hold",
    "spans_workflow",
    "on_lock_lost",
)
#: The names that no program is likely to use for a purpose of its own.
DISTINCTIVE = ("unique_on", "on_duplicate", "spans_workflow", "on_lock_lost")
#: A name that is one letter away from these is a slip. ``lock`` and ``blocks`` need not be.
_LONG_NAMES = tuple(name for name in NAMES if name != "locks")

#: Options of other libraries and of ``Lock``, each with what to use instead.
_FOREIGN = {
    "once": "unique_on and on_duplicate",
    "raise_on_duplicate": 'on_duplicate="raise"',
    "lock_expiry": "max_hold",
    "lock_timeout": "max_hold, or lock_ttl",
    "queue_lock": "on_duplicate",
    "running_lock": "on_duplicate",
    "rate": 'locks=[Lock(name, rate="10/s")], or Celery\'s rate_limit for one worker',
    "burst": 'locks=[Lock(name, rate="10/s", burst=5)]',
}
_A_LIMIT = "locks=[Lock(name, limit=3)]"
#: Words that people try for an option, and that a task may also have for a purpose of its own.
_GUESSES = {
    "limit": _A_LIMIT,
    "concurrency": _A_LIMIT,
    "concurrency_limit": _A_LIMIT,
    "max_concurrency": _A_LIMIT,
    "max_concurrent": _A_LIMIT,
    "max_instances": _A_LIMIT,
    "ttl": "lock_ttl for the lease, min_interval to go on merging calls, or Celery's expires",
    "lock_key": "locks, or unique_on",
    "lock_name": "locks",
    "unique_by": "unique_on",
    "unique_key": "unique_on",
    "unique_keys": "unique_on",
    "graceful": 'on_duplicate="join", which is the default',
    "unlock_before_run": 'on_duplicate="rerun"',
    "singleton_lock_ttl": "lock_ttl",
    **dict.fromkeys(
        (f"singleton_lock_{name}" for name in ("url", "options", "prefix", "headers")),
        "the app's setting of that name",
    ),
}
#: The methods by which celery-once and celery-singleton name a job, with their last parameters.
_FOREIGN_METHODS = {"get_key": ("args", "kwargs"), "generate_lock": ("task_args", "task_kwargs")}


def meant_in_decorator(name: str) -> str | None:
    """What to use instead of a name that, in ``@app.task(...)``, is always a mistake."""
    return _FOREIGN.get(name) or _closest(name, NAMES, 0.8)


def surely_meant(name: str, value: Any) -> str | None:
    """What to use instead of a name that is a mistake wherever nothing reads it."""
    if name in _FOREIGN_METHODS and (code := getattr(value, "__code__", None)):
        last = code.co_varnames[: code.co_argcount][-2:]
        return "unique_on, which can be a function" if last == _FOREIGN_METHODS[name] else None
    if (name == "once" and isinstance(value, dict)) or name == "raise_on_duplicate":
        return _FOREIGN[name] if value else None
    if callable(value):
        return None
    return _closest(name.lower(), DISTINCTIVE, 0.85) or _closest(name, _LONG_NAMES, 0.87)


def perhaps_meant(name: str) -> str | None:
    """What to use instead of a name that may also be the user's own."""
    word = name.lower()
    return _GUESSES.get(word) or _FOREIGN.get(word) or _closest(word, NAMES, 0.85)


def _closest(name: str, names: tuple[str, ...], likeness: float) -> str | None:
    return next(iter(get_close_matches(name, names, 1, likeness)), None)
