"""Works out a call's identity from its arguments, in the same way for caller and worker.

The text that is hashed is part of the stored format: a change gives queued jobs new identities.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

from ..errors import ConfigurationError
from .functions import Function
from .parameters import RAW, Parameters

#: What the hashed text, and an error, call the value that a ``unique_on`` function returns.
_FUNCTIONS_VALUE = "the value of unique_on"


class Identity:
    """Says which calls of one task are the same job."""

    def __init__(self, name: str, run: Callable[..., Any], unique_on: Any, serializer: str) -> None:
        self.parameters = parameters = Parameters(name, run, serializer)
        #: Whether every argument counts.
        self.is_whole = unique_on is None
        self._function = None
        if callable(unique_on):
            self._function = Function(name, "unique_on", unique_on, parameters)
        self._names = [] if self._function else self._listed(unique_on)
        #: The arguments that the identity depends on.
        self.uses = set(self._function.uses if self._function else self._names)
        if self.is_whole:
            self.uses.add(RAW)
        #: The arguments without which the identity cannot be worked out.
        self.needs = self._function.needs if self._function else set(self._names)

    def _listed(self, unique_on: Any) -> list[str]:
        """Checks a ``unique_on`` that is not a function, and returns the parameters that it
        names."""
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

    def of(self, arguments: dict[str, Any]) -> str:
        names, values = self._names, arguments
        if self._function:
            names, values = [_FUNCTIONS_VALUE], {_FUNCTIONS_VALUE: self._function(arguments)}
        elif self.is_whole and RAW in arguments:
            names = [RAW]
        text = ""
        for name in names:
            # An argument that equals its default has no form, so f(1) and f(1, page=0) are one job.
            if form := self.parameters.form(name, values[name]):
                text += f"{name}={form}"
        return hashlib.blake2s(text.encode("utf-8", "surrogatepass"), digest_size=16).hexdigest()
