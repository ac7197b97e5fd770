"""The names of a task's options, and what to use in place of a name that is not one of them."""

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
    "lock_wait",
    "lock_ttl",
    "max_hold",
    "spans_workflow",
    "on_lock_lost",
)
#: The options whose names no program is likely to use for a purpose of its own.
DISTINCTIVE = ("unique_on", "on_duplicate", "spans_workflow", "on_lock_lost")

#: How alike a name and an option must be, by difflib's ratio, for the name to be a near miss. A
#: keyword of ``@app.task`` is nearly always meant as an option, so less likeness is enough there.
_LIKENESS, _LIKENESS_IN_DECORATOR = 0.85, 0.8

_USE_A_LIMIT = "locks=[Lock(name, limit=3)]"
#: Words that people try as options, each with what to use instead. Many are options of other
#: libraries or of ``Lock``. A task may also have any of them for a purpose of its own.
_GUESSES = {
    "once": "unique_on and on_duplicate",
    "raise_on_duplicate": 'on_duplicate="raise"',
    "lock_expiry": "max_hold",
    "lock_timeout": "lock_wait, max_hold or lock_ttl",
    "blocking_timeout": "lock_wait",
    "queue_lock": "on_duplicate",
    "running_lock": "on_duplicate",
    "rate": 'locks=[Lock(name, rate="10/s")], or Celery\'s rate_limit for one worker',
    "burst": 'locks=[Lock(name, rate="10/s", burst=5)]',
    "limit": _USE_A_LIMIT,
    "concurrency": _USE_A_LIMIT,
    "concurrency_limit": _USE_A_LIMIT,
    "max_concurrency": _USE_A_LIMIT,
    "max_concurrent": _USE_A_LIMIT,
    "max_instances": _USE_A_LIMIT,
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
#: The methods by which celery-once and celery-singleton name a job. Their last two parameters tell
#: them from a user's own methods of the same names.
_FOREIGN_METHODS = {"get_key": ("args", "kwargs"), "generate_lock": ("task_args", "task_kwargs")}


def instead_of_foreign(name: str, value: Any) -> str | None:
    """What to use instead, if this name and value are in use as an option or a method of
    celery-once or celery-singleton. A false value asks for nothing, and gives None."""
    if name in _FOREIGN_METHODS and (code := getattr(value, "__code__", None)):
        last = code.co_varnames[: code.co_argcount][-2:]
        return "unique_on, which can be a function" if last == _FOREIGN_METHODS[name] else None
    if (name == "once" and isinstance(value, dict)) or name == "raise_on_duplicate":
        return _GUESSES[name] if value else None
    return None


def instead_of_guess(name: str, *, in_decorator: bool = False) -> str | None:
    """What to use instead, if the name is a word that people try, or is close to an option's."""
    likeness = _LIKENESS_IN_DECORATOR if in_decorator else _LIKENESS
    return _GUESSES.get(name.lower()) or closest_option(name, likeness)


def closest_option(name: str, likeness: float = _LIKENESS) -> str | None:
    """The option that this name equals or nearly equals, ignoring case."""
    return next(iter(get_close_matches(name.lower(), NAMES, 1, likeness)), None)
