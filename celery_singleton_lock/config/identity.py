"""Arguments -> identity. Pure, so that caller and worker agree.

The text that is hashed is part of the stored format: a change gives queued jobs new identities.
"""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from enum import Enum
from pathlib import PurePath
from typing import Any

from celery.app.task import Context
from celery.exceptions import SoftTimeLimitExceeded
from kombu import serialization
from kombu.exceptions import KombuError
from kombu.utils.json import JSONEncoder

from ..errors import ConfigurationError, IdentityError

MAX_DEPTH = 100

#: By every serializer.
CARRIED_AS_IS = {str, int, bool, type(None)}
_P = inspect.Parameter


class _Unstable(Exception):
    """Says what a value is, without saying what it holds."""


def as_received(value: Any, serializer: str) -> Any:
    """A value as a worker will see it: JSON, for one, turns a dict's keys into strings."""
    try:
        content_type, encoding, data = serialization.dumps([value], serializer)
        return serialization.loads(data, content_type, encoding, accept=[content_type])[0]
    except KombuError as error:  # A direct call needs no serializer, and a publish raises itself.
        if isinstance(error.__context__, SoftTimeLimitExceeded):  # Kombu wraps every exception.
            raise error.__context__ from None
        return value


def _form(value: Any, depth: int = 0) -> str:
    """Text that is the same for equal values of one type, and differs for all others."""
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
        raise _Unstable(f"is nested more than {MAX_DEPTH} deep")
    depth += 1
    if isinstance(value, (list, tuple)):
        return f"[{''.join([_form(item, depth) for item in value])}]"
    if isinstance(value, Mapping):
        pairs = [_form(key, depth) + _form(item, depth) for key, item in value.items()]
        return f"{{{''.join(sorted(pairs))}}}"
    if isinstance(value, (set, frozenset)):
        return f"<{''.join(sorted([_form(item, depth) for item in value]))}>"
    return f"({_form(_plainer(value), depth)})"


def _plainer(value: Any) -> Any:
    kind = type(value).__qualname__
    if isinstance(value, Enum):
        return kind, value.value
    if isinstance(value, timedelta):
        return kind, value.days, value.seconds, value.microseconds
    if isinstance(value, Context):  # Celery calls an errback with the request and the exception
        return kind, value.id
    if isinstance(value, (str, PurePath, BaseException)):
        return kind, str(value)
    with suppress(TypeError):
        return JSONEncoder().default(value)  # dates, UUID, Decimal, bytes and registered types
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return kind, {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(type(value), "model_dump"):
        return kind, dict(value)
    raise _Unstable(f"holds a value of type {kind}, which has no stable form")


class Identity:
    """Says which calls of one task are the same job."""

    def __init__(self, name: str, run: Callable[..., Any], unique_on: Any, serializer: str) -> None:
        self._name = name
        self._signature = inspect.signature(run)
        parameters = self._signature.parameters.values()
        self.parameters = [p.name for p in parameters]
        self._extra = next((p.name for p in parameters if p.kind is _P.VAR_KEYWORD), None)
        self._simple = all(p.kind is _P.POSITIONAL_OR_KEYWORD for p in parameters)
        self._defaults: dict[str, Any] = {}
        self._default_forms: dict[str, set[str]] = {}
        for p in parameters:
            default = {_P.VAR_POSITIONAL: (), _P.VAR_KEYWORD: {}}.get(p.kind, p.default)  # type: ignore[call-overload]
            if default is not _P.empty:
                self._defaults[p.name] = default
                forms = self._default_forms[p.name] = set()
                with suppress(_Unstable):
                    forms.add(_form(default))
                    forms.add(_form(as_received(default, serializer)))
        self._function = unique_on if callable(unique_on) else None
        self._names = self._asked_by(unique_on) if self._function else self._listed(unique_on)
        #: The parameters that it depends on.
        self.uses = self.parameters if self._function else self._names

    def _listed(self, unique_on: Any) -> list[str]:
        if unique_on is None:
            return sorted(self.parameters)
        if isinstance(unique_on, str):
            unique_on = [unique_on]
        if not isinstance(unique_on, (list, tuple, set, frozenset)):
            raise ConfigurationError(
                f"unique_on must be a list of parameter names or a function, not {unique_on!r}"
            )
        self.require("unique_on", unique_on)
        return sorted(set(unique_on))

    def _asked_by(self, function: Callable[..., Any]) -> list[str]:
        """The keywords to give a ``unique_on`` function; ``["**"]`` if it takes them all."""
        asked = inspect.signature(function).parameters.values()
        if any(p.kind in (_P.VAR_POSITIONAL, _P.POSITIONAL_ONLY) for p in asked):
            raise ConfigurationError("a unique_on function must take the arguments as keywords")
        named = [p for p in asked if p.kind is not _P.VAR_KEYWORD]
        if not self._extra:
            self.require("the unique_on function", [p.name for p in named if p.default is _P.empty])
        return [p.name for p in named] if len(named) == len(asked) else ["**"]

    def require(self, option: str, names: Any) -> None:
        for name in names:
            if name not in self.parameters:
                known = ", ".join(self.parameters) or "none"
                raise ConfigurationError(
                    f"{option} names {name!r}, which is not a parameter of the task "
                    f"(it has: {known})"
                )

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Every parameter's value in this call, defaults included."""
        if self._simple and not kwargs and len(args) == len(self.parameters):
            return dict(zip(self.parameters, args, strict=True))
        try:
            return self._defaults | self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{self._name}(): {error}") from None

    def is_default(self, name: str, value: Any) -> bool:
        return self._defaults.get(name, _P.empty) is value

    def of(self, arguments: dict[str, Any]) -> str:
        if self._function:
            keywords = dict(arguments)
            keywords.update(keywords.pop(self._extra) if self._extra else {})
            if self._names != ["**"]:
                keywords = {name: keywords[name] for name in self._names if name in keywords}
            try:
                value = self._function(**keywords)
            except (AttributeError, LookupError, TypeError) as error:
                raise IdentityError(
                    f"{self._name}: the unique_on function raised {type(error).__name__}. It gets "
                    "the arguments as a worker receives them, so a pydantic model is a dict."
                ) from error
            text = self._part("the value of unique_on", value)
        else:
            text = "".join([self._part(name, arguments[name]) for name in self._names])
        return hashlib.blake2s(text.encode("utf-8", "surrogatepass"), digest_size=16).hexdigest()

    def _part(self, name: str, value: Any) -> str:
        if self.is_default(name, value):
            return ""
        try:
            form = _form(value)
        except _Unstable as why:
            raise IdentityError(
                f"{self._name}: {name!r} {why}, so it cannot identify a job. Pass plain data, "
                "or set unique_on to the parameters, or a function of them, that do."
            ) from None
        return "" if form in self._default_forms.get(name, ()) else f"{name}={form}"
