"""Arguments -> identity. Pure, so that caller and worker agree.

The text that is hashed is part of the stored format: a change gives queued jobs new identities.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from ..errors import ConfigurationError, IdentityError
from .parameters import RAW, Parameters, signature_of


class Identity:
    """Says which calls of one task are the same job."""

    def __init__(self, name: str, run: Callable[..., Any], unique_on: Any, serializer: str) -> None:
        self._name = name
        self.parameters = parameters = Parameters(name, run, serializer)
        #: Whether every argument counts.
        self.is_whole = unique_on is None
        self._function = unique_on if callable(unique_on) else None
        self._names = self._asked_by(unique_on) if self._function else self._listed(unique_on)
        #: The arguments that it depends on.
        self.uses = {*parameters.names, parameters.extra} if self._function else set(self._names)
        if self.is_whole:
            self.uses.add(RAW)

    def _listed(self, unique_on: Any) -> list[str]:
        if unique_on is None:
            return sorted(self.parameters.names)
        if isinstance(unique_on, str):
            unique_on = [unique_on]
        if not isinstance(unique_on, (list, tuple, set, frozenset)):
            raise ConfigurationError(
                f"unique_on must be a list of parameter names or a function, not {unique_on!r}"
            )
        self.parameters.require("unique_on", unique_on)
        return sorted(set(unique_on))

    def _asked_by(self, function: Callable[..., Any]) -> list[str]:
        """The keywords to give a ``unique_on`` function; ``["**"]`` if it takes them all."""
        option, known = "the unique_on function", self.parameters.names
        asked = signature_of(function).parameters.values()
        if any(p.kind in (Parameter.VAR_POSITIONAL, Parameter.POSITIONAL_ONLY) for p in asked):
            raise ConfigurationError("a unique_on function must take the arguments as keywords")
        named = [p for p in asked if p.kind is not Parameter.VAR_KEYWORD]
        if self.parameters.extra not in known:  # The task has no **kwargs that could hold them.
            self.parameters.require(option, [p.name for p in named if p.default is p.empty])
        self.parameters.require(option, [p.name for p in named if p.name in known])
        if len(named) == len(asked):
            return [p.name for p in named]
        self.parameters.require_positions(option)
        return ["**"]

    def of(self, arguments: dict[str, Any]) -> str:
        if self._function:
            text = self._part("the value of unique_on", self._ask(self._function, arguments))
        elif self.is_whole and RAW in arguments:
            text = self._part(RAW, arguments[RAW])
        else:
            text = "".join([self._part(name, arguments[name]) for name in self._names])
        return hashlib.blake2s(text.encode("utf-8", "surrogatepass"), digest_size=16).hexdigest()

    def _ask(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        keywords = {name: value for name, value in arguments.items() if name != RAW}
        keywords.update(keywords.pop(self.parameters.extra, {}))
        if self._names != ["**"]:
            keywords = {name: keywords[name] for name in self._names if name in keywords}
        try:
            return function(**keywords)
        except (AttributeError, LookupError, TypeError) as error:
            raise IdentityError(
                f"{self._name}: the unique_on function raised {type(error).__name__}. It gets "
                "the arguments as a worker receives them, so a pydantic model is a dict."
            ) from error

    def _part(self, name: str, value: Any) -> str:
        form = self.parameters.form(name, value)
        return form and f"{name}={form}"
