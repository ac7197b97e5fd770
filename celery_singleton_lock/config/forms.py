"""A value's form: text that is the same for equal values of one type, and differs for all others.

Forms are part of the stored format: a change gives queued jobs new identities.
"""

from __future__ import annotations

import dataclasses
import pickle
import sys
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property
from pathlib import PurePath
from types import MemberDescriptorType
from typing import Any
from uuid import UUID

from celery.app.task import Context
from celery.canvas import Signature
from celery.exceptions import SoftTimeLimitExceeded
from kombu import serialization
from kombu.exceptions import KombuError
from kombu.utils.json import JSONEncoder

MAX_DEPTH = 100

#: The types that every serializer delivers unchanged.
CARRIED_AS_IS = {str, int, bool, type(None)}
_CONTAINERS = {list, tuple, dict, set, frozenset}
_HAVE_OWN_FORMS = (
    *_CONTAINERS, Mapping, Enum, str, PurePath, BaseException,
    timedelta, date, time, Decimal, UUID, bytes,
)  # fmt: skip
#: Fixed, so that callers and workers on different versions of Python agree.
_PICKLE_PROTOCOL = 4


class Unstable(Exception):
    """A value has no form. The message describes its type and never its contents, which are a
    task's arguments and must stay out of errors.
    """


def as_received(value: Any, serializer: str) -> Any:
    """A value as a worker will see it: JSON, for one, turns a dict's keys into strings."""
    try:
        content_type, encoding, data = serialization.dumps([value], serializer)
        return serialization.loads(data, content_type, encoding, accept=[content_type])[0]
    # The value is used as it is. A direct call needs no serializer, and for any other call Celery
    # raises this same error when it publishes.
    except KombuError as error:
        if isinstance(error.__context__, SoftTimeLimitExceeded):  # Kombu wraps every exception.
            raise error.__context__ from None
        return value


def form_of(value: Any, depth: int = 0) -> str:
    """Returns the value's form, or raises ``Unstable``. ``depth`` counts the containers around
    it."""
    kind = type(value)
    if kind is str:
        return f"s{len(value)}:{value}"
    if kind is int:
        return f"i{value:x};"
    if kind is bool or value is None:
        return f"{value};"
    if kind is float:
        return f"f{value.hex()};"
    if depth >= MAX_DEPTH:
        raise Unstable(f"is nested more than {MAX_DEPTH} deep")
    depth += 1
    if isinstance(value, (list, tuple)):
        form = f"[{''.join([form_of(item, depth) for item in value])}]"
    elif isinstance(value, Mapping):
        pairs = [form_of(key, depth) + form_of(item, depth) for key, item in value.items()]
        form = f"{{{''.join(sorted(pairs))}}}"
    elif isinstance(value, (set, frozenset)):
        form = f"<{''.join(sorted([form_of(item, depth) for item in value]))}>"
    else:
        form = f"({form_of(_plainer(value), depth)})"
    if kind in _CONTAINERS:
        return form
    if name := _class_name(value):
        form += f"@{form_of(name)}"
    if not (hidden := _hidden(value)):
        return form
    try:
        return f"{form}+{form_of(hidden, depth)}"
    except Unstable:
        if not isinstance(value, BaseException):
            raise
        # An errback gets whatever its task raised, so an exception is never refused.
        return form + _pickled(hidden)


def _class_name(value: Any) -> str | None:
    """The name that tells a value's class from all others. None where its form needs none."""
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    if package in sys.stdlib_module_names:
        # Only its exceptions share names. Its submodules change between versions of Python.
        is_ambiguous = isinstance(value, BaseException) and package != "builtins"
        return f"{package}.{kind.__qualname__}" if is_ambiguous else None
    if isinstance(value, (Context, Signature)) or _is_registered(value):
        return None
    return f"{kind.__module__}.{kind.__qualname__}"


def _is_registered(value: Any) -> bool:
    """Whether the app has registered the value's type with kombu's JSON. The form is then that
    encoder's output, which already names the type.
    """
    if isinstance(value, _HAVE_OWN_FORMS) or hasattr(value, "__json__"):
        return False
    try:
        JSONEncoder().default(value)
    except TypeError:
        return False
    return True


def _plainer(value: Any) -> Any:
    """Turns a value that is neither a scalar nor a container into containers and scalars."""
    kind = type(value).__qualname__
    if isinstance(value, Enum):
        return kind, value.value
    if isinstance(value, timedelta):
        return kind, value.days, value.seconds, value.microseconds
    if isinstance(value, Context):  # Celery passes the failed task's request to an errback.
        return kind, value.id
    if isinstance(value, (str, PurePath, BaseException)):
        return kind, str.__str__(str(value))  # A subclass's __str__ may return a subclass.
    with suppress(TypeError):
        # This covers dates, UUID, Decimal, bytes and the types that are registered with kombu.
        return JSONEncoder().default(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return kind, {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(type(value), "model_dump"):
        return kind, dict(value)
    raise Unstable(f"holds a value of type {kind}, which has no stable form")


def _hidden(value: Any) -> dict[str, Any]:
    """What a value holds besides its items, its fields or its text. Pickle carries that too.

    A key in brackets stands for something that is not an attribute.
    """
    # The attributes of these types are implementation details, and add nothing to their value.
    if isinstance(value, (Enum, Context, Signature, ChainMap)):
        return {}
    held = _attributes(value)
    if isinstance(value, BaseException):
        return held | _unprinted(value)
    if isinstance(value, str):
        text = str.__str__(value)
        return held if text == str(value) else held | {"(text)": text}
    if isinstance(value, dict):  # Django's QueryDict, for one, shows each key's last value only.
        stored = dict(dict.items(value))
        return held if stored == dict(value.items()) else held | {"(items)": stored}
    # A single attribute is taken to be where the mapping keeps its items.
    if isinstance(value, Mapping):
        return held if len(held) > 1 else {}
    if isinstance(value, (list, tuple, set, frozenset, PurePath, timedelta)):
        return held
    if isinstance(value, (date, time, Decimal, UUID, bytes)):
        return held
    if hasattr(value, "__json__"):
        shown = value.__json__()
        parts = [shown, *shown.values()] if isinstance(shown, dict) else [shown]
        return {name: item for name, item in held.items() if not any(item is p for p in parts)}
    with suppress(TypeError):
        JSONEncoder().default(value)
        return {}  # Whoever registered the type with kombu has said what it holds.
    if dataclasses.is_dataclass(value):
        fields = {field.name for field in dataclasses.fields(value)}
        return {name: item for name, item in held.items() if name not in fields}
    return getattr(value, "__pydantic_private__", None) or {}


def _attributes(value: Any) -> dict[str, Any]:
    """The value's instance attributes and slots. It leaves out ``cached_property`` values, a
    generic's type parameters, and the slots of the standard library's classes.
    """
    kind, own = type(value), getattr(value, "__dict__", {})
    held = {
        name: item
        for name, item in ({} if own is value else own).items()  # A dict may be its own __dict__.
        if name != "__orig_class__" and not isinstance(getattr(kind, name, None), cached_property)
    }
    for cls in kind.__mro__:
        if "__slots__" in vars(cls) and cls.__module__.split(".")[0] not in sys.stdlib_module_names:
            for name, slot in vars(cls).items():
                if isinstance(slot, MemberDescriptorType) and hasattr(value, name):
                    held[name] = getattr(value, name)
    return held


def _unprinted(error: BaseException) -> dict[str, Any]:
    """The parts of an exception that ``str(error)`` does not show exactly."""
    held: dict[str, Any] = {}
    if isinstance(error, ImportError) and (error.name or error.path):
        held["(module)"] = error.name, error.path
    message = error.args[0] if len(error.args) == 1 else None
    is_printed = type(message) is str and message and str(error) in (message, repr(message))
    if error.args and not is_printed:
        held["(args)"] = error.args
    return held


def _pickled(hidden: dict[str, Any]) -> str:
    """A form for an exception's attributes that have no stable one: their pickle."""
    try:
        return f"+p{pickle.dumps(hidden, _PICKLE_PROTOCOL).hex()};"
    except SoftTimeLimitExceeded:
        raise
    # No message can carry this exception, so the call is a direct one. That is never merged, so two
    # exceptions that share a form only exclude each other.
    except Exception:
        return ""
