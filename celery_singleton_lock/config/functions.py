"""A function that a user gives as an option, and that is called with a call's arguments."""

from __future__ import annotations

from collections.abc import Callable
from inspect import Parameter
from typing import Any

from ..errors import ConfigurationError, IdentityError
from .parameters import RAW, Parameters, signature_of


class Function:
    """Wraps a ``unique_on`` or ``locks`` function. It checks the function's parameters against the
    task's, and passes it, as keywords, the arguments that it names.
    """

    def __init__(
        self, task_name: str, option: str, function: Callable[..., Any], parameters: Parameters
    ) -> None:
        self._task_name, self._function, self._parameters = task_name, function, parameters
        self._subject = subject = f"the {option} function"
        asked = signature_of(function).parameters.values()
        if any(p.kind in (Parameter.VAR_POSITIONAL, Parameter.POSITIONAL_ONLY) for p in asked):
            raise ConfigurationError(f"a {option} function must take the arguments as keywords")
        named = [p for p in asked if p.kind is not Parameter.VAR_KEYWORD]
        if parameters.extra not in parameters.names:  # The task has no **kwargs to hold them.
            parameters.require(subject, [p.name for p in named if p.default is p.empty])
        parameters.require(subject, [p.name for p in named if p.name in parameters.names])
        #: The keywords to pass. None if the function has ``**kwargs``, and so gets every argument.
        self._keywords = [p.name for p in named] if len(named) == len(asked) else None
        if self._keywords is None:
            parameters.require_positions(subject)
        #: The arguments that the function may depend on.
        self.uses = {*parameters.names, parameters.extra}
        #: The arguments that it is given, and so must be known before it can be called.
        self.needs = set(parameters.names if self._keywords is None else self._keywords)

    def __call__(self, arguments: dict[str, Any]) -> Any:
        keywords = {name: value for name, value in arguments.items() if name != RAW}
        keywords.update(keywords.pop(self._parameters.extra, {}))
        if self._keywords is not None:
            keywords = {name: keywords[name] for name in self._keywords if name in keywords}
        try:
            return self._function(**keywords)
        except (AttributeError, LookupError, TypeError) as error:
            raise IdentityError(
                f"{self._task_name}: {self._subject} raised {type(error).__name__}. It gets "
                "the arguments as a worker receives them, so a pydantic model is a dict. It "
                "cannot see the request or its headers."
            ) from error
