"""Finds options and settings that seem to have no effect.

They may be deliberate, so they are not errors. ``doctor`` shows them, and a worker logs them as it
starts.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import ConfigurationError
from ..runtime import report
from . import option_names, setting_names, unread, values

if TYPE_CHECKING:
    from celery import Celery

#: The settings of celery-once and celery-singleton, each with what to use instead.
_FOREIGN_SETTINGS = {
    "once": "singleton_lock_url",
    "singleton_backend_url": "singleton_lock_url",
    "singleton_backend_kwargs": "singleton_lock_options",
    "singleton_key_prefix": "singleton_lock_prefix",
    "singleton_raise_on_duplicate": 'on_duplicate="raise" on the tasks',
    "singleton_lock_expiry": "max_hold on the tasks",
}
_OPTIONS_THAT_REQUIRE_A_LOCK = (
    "min_interval",
    "debounce",
    "max_wait",
    "lock_wait",
    "lock_ttl",
    "max_hold",
    "spans_workflow",
)


class Ignored(NamedTuple):
    """One finding: the name of ``doctor``'s check, what was found, and what to change."""

    check: str
    found: str
    advice: str
    stops_jobs: bool = False


def ignored_input(app: Celery) -> Iterator[Ignored]:
    for _, task in sorted(app.tasks.items()):
        yield from (_of_singleton if hasattr(task, "singleton_options") else _of_ordinary)(task)
    yield from _of_settings(app)
    yield from _of_beat(app)
    yield from _of_routes(app.conf.task_routes)
    yield from _of_annotations(app.conf.task_annotations)


def warn_of_ignored_input(app: Celery) -> None:
    for each in ignored_input(app):
        report.log(logging.WARNING, "ignored", "%s. %s", each.found, each.advice)


def _of_ordinary(task: Any) -> Iterator[Ignored]:
    """Finds this library's options on a task that is not a ``SingletonTask``."""
    names = vars(type(task)).keys() & option_names.NAMES
    names.update(name for name in option_names.DISTINCTIVE if getattr(task, name, None))
    if undeclared := names - unread.declared_names(type(task)):
        found = f"{task.name} sets {min(undeclared)}, but nothing locks it"
        yield Ignored("base", found, f"Give it base=SingletonTask. {unread.OR_DECLARE}")


def _of_singleton(task: Any) -> Iterator[Ignored]:
    """Finds attributes that look like options, and options that do nothing under "allow"."""
    for name, advice in unread.suspicious_attributes(task):
        yield Ignored("options", f"{task.name} has {name}, which is no option", advice)
    own = vars(type(task))
    if own.get("on_duplicate") and not task.singleton_options.takes_locks:
        for name in filter(own.get, _OPTIONS_THAT_REQUIRE_A_LOCK):
            found = f'{task.name} sets {name}, which does nothing under "allow" without locks'
            yield Ignored("options", found, "Remove it, or choose another on_duplicate.")


def _of_settings(app: Celery) -> Iterator[Ignored]:
    conf = app.conf
    for key, name in setting_names.plain_names(conf).items():
        advice = None
        ours = re.sub("^singleton_(lock_)?", "singleton_lock_", name)
        if ours in setting_names.NAMES and conf.get(key) != conf.get(ours):
            advice = f"This app reads {setting_names.spelt_for(conf, ours)}."
        elif name in _FOREIGN_SETTINGS and conf.get(key) and not _has_other_locking_library(app):
            advice = f"It is another library's. Remove it, and use {_FOREIGN_SETTINGS[name]}."
        elif key != name.upper() and name.removeprefix("task_") in option_names.NAMES:
            advice = "It is a task's option. Set it in a base class, or in task_annotations."
        if advice:
            yield Ignored("settings", f"the setting {key} is not read", advice)
    for name in setting_names.NAMES:
        for variable in (name.upper(), f"CELERY_{name.upper()}"):
            if os.environ.get(variable) and conf.get(name) is None:
                found = f"the environment variable {variable} is not read"
                yield Ignored(
                    "settings", found, f"Set {setting_names.spelt_for(conf, name)} to it."
                )
    listed = values.header_names("singleton_lock_headers", conf.get("singleton_lock_headers"))
    for name in listed or ():
        if re.search(r"\s", name):
            found = f"singleton_lock_headers has {name!r}, which is read as one header's name"
            yield Ignored("settings", found, "If it is several, list them apart.")


def _has_other_locking_library(app: Celery) -> bool:
    """Whether any task still uses celery-once or celery-singleton, which read their own
    settings."""
    marks = ("once", "raise_on_duplicate")
    return any(hasattr(task, mark) for task in app.tasks.values() for mark in marks)


def _of_beat(app: Celery) -> Iterator[Ignored]:
    """Finds beat entries whose options would make ``apply_async`` raise at every tick."""
    for name, entry in (app.conf.beat_schedule or {}).items():
        if not isinstance(entry, Mapping):
            continue
        own = getattr(app.tasks.get(entry.get("task")), "singleton_options", None)
        options = entry.get("options") or {}
        try:
            if own:
                own.check_call(options)
            if own and options.get("on_duplicate") is not None:
                own.policy_for_call(options["on_duplicate"])
        except ConfigurationError as error:
            yield Ignored("beat", f"beat cannot send {name!r}", f"{error}.", stops_jobs=True)


def _of_routes(routes: Any) -> Iterator[Ignored]:
    for pattern, option in _options_in(routes):
        found = f"task_routes sets {option} for {pattern}, which a route cannot do"
        yield Ignored("routes", found, "Set it on the task, or in task_annotations.")


def _of_annotations(annotations: Any) -> Iterator[Ignored]:
    for pattern, option in _options_in(annotations):
        if pattern != "*" and "*" in str(pattern):
            found = f"task_annotations sets {option} for {pattern}, and takes no pattern"
            yield Ignored("annotations", found, 'Name each task, or use "*" for all.')


def _options_in(setting: Any) -> Iterator[tuple[Any, str]]:
    """Yields the key of each route or annotation that sets one of this library's options, and that
    option.

    The setting is one table, or a list of tables and of other objects, which are skipped. A table
    is a mapping or a list of pairs.
    """
    for table in setting if isinstance(setting, (list, tuple)) else [setting]:
        pairs = table.items() if isinstance(table, Mapping) else table
        for pair in pairs if isinstance(table, (Mapping, list, tuple)) else ():
            match pair:
                case (key, Mapping() as entry) if names := entry.keys() & option_names.NAMES:
                    yield key, min(names)
