"""A task's parameters, and their values in one call.

A call need not fit the signature: a decorator may supply an argument, a base class may add one, and
``typing=False`` sends anything. So a call is refused only if an option needs a value that it hides.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..errors import ConfigurationError, IdentityError
from .forms import Unstable, as_received, form_of
from .wrappers import Shift, Wrappers

_P = inspect.Parameter

#: Among a call's arguments: its ``[args, kwargs]``, if the parameters do not tell all of them.
RAW = "*"

MEND = (
    "Pass it by keyword, or set the decorator's wrapper.__signature__ to the parameters that "
    "callers give."
)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Leaves annotations unevaluated: they may name what only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.STRING)
    return inspect.signature(function)


class Parameters:
    def __init__(self, task_name: str, run: Callable[..., Any], serializer: str) -> None:
        self._task_name = task_name
        try:
            self._signature = signature_of(run)
        except ValueError:  # bind=True on a wrapper that keeps `self` from a function of nothing
            self._signature = signature_of(lambda *args, **kwargs: None)
        self.wrappers = Wrappers(run)
        parameters = self._signature.parameters.values()

        def of_kind(*kinds: object) -> list[str]:
            return [p.name for p in parameters if p.kind in kinds]

        self.names = [p.name for p in parameters]
        self._positional = of_kind(_P.POSITIONAL_ONLY, _P.POSITIONAL_OR_KEYWORD)
        self._keywords = set(of_kind(_P.POSITIONAL_OR_KEYWORD, _P.KEYWORD_ONLY))
        self._rest = of_kind(_P.VAR_POSITIONAL)
        #: Among a call's arguments: the keywords that name no parameter.
        self.extra = next(iter(of_kind(_P.VAR_KEYWORD)), "**")
        self._simple = self.names == self._positional and not self.wrappers.shift
        #: For each parameter that every call must reveal, the option that needs it.
        self._needed: dict[str, str] = {}
        self._defaults: dict[str, Any] = {}
        self._default_forms: dict[str, set[str]] = {}
        for p in parameters:
            default = {_P.VAR_POSITIONAL: (), _P.VAR_KEYWORD: {}}.get(p.kind, p.default)  # type: ignore[call-overload]
            if default is not _P.empty:
                self._defaults[p.name] = default
                forms = self._default_forms[p.name] = set()
                with suppress(Unstable):
                    forms.add(form_of(default))
                    forms.add(form_of(as_received(default, serializer)))

    def require(self, option: str, names: Iterable[str]) -> None:
        """From now on, ``bind`` refuses a call that hides one of these parameters."""
        for name in names:
            if name not in self.names:
                raise ConfigurationError(
                    f"{option} names {name!r}, which is not a parameter of the task "
                    f"(it has: {', '.join(self.names) or 'none'}). Name one of those, or add it to "
                    "the function with a default. A decorator hides the function's parameters "
                    "unless it uses functools.wraps."
                )
            self._needed.setdefault(name, option)

    def require_positions(self, option: str) -> None:
        """From now on, ``bind`` refuses a call with a positional argument that it cannot name."""
        self._needed[RAW] = option

    def is_default(self, name: str, value: Any) -> bool:
        return self._defaults.get(name, _P.empty) is value

    def form(self, name: str, value: Any) -> str:
        """Empty for a value that equals the parameter's default."""
        if self.is_default(name, value):
            return ""
        try:
            form = form_of(value)
        except Unstable as why:
            raise IdentityError(
                f"{self._task_name}: {'an argument' if name == RAW else repr(name)} {why}, so it "
                "cannot identify a job. Pass plain data, or set unique_on to the parameters, or a "
                "function of them, that do."
            ) from None
        return "" if form in self._default_forms.get(name, ()) else form

    def at_risk(self, *, all_count: bool) -> list[str]:
        """The parameters that matter, and whose positions a wrapper moves or may move.

        Where ``all_count`` for the identity, a wrong name does harm only if it has a default: an
        argument that equals it is left out.
        """
        shift, wrappers = self.wrappers.shift, self.wrappers
        start = shift.start if shift and wrappers.understood else 0
        exposed = [*self._positional[start:], *self._rest] if wrappers.suspects else []
        if RAW in self._needed:
            return exposed
        unseen = all_count and not wrappers.understood  # bind() allows for a move that is seen.
        optional = self._defaults.keys() & self._positional if unseen else ()
        return [name for name in exposed if name in self._needed or name in optional]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The parameters' values in this call, defaults included, and perhaps ``RAW``."""
        if self._simple and not kwargs and len(args) == len(self.names):
            return dict(zip(self.names, args, strict=True))
        try:
            arguments = self._defaults | self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            misfit = f"the call does not fit the task's signature ({error})"
        else:
            if (shift := self.wrappers.shift) and len(args) > shift.start:
                self._refuse_hidden(arguments, args, kwargs, shift, "a decorator moves arguments")
                if self._is_ambiguous(args, kwargs, shift):
                    arguments[RAW] = [args, kwargs]
            return arguments
        arguments = self._bind_loosely(args, kwargs)
        shift = self.wrappers.shift
        if not self.wrappers.understood and not self._positions_fit(args, kwargs):
            shift = Shift(0, len(self._positional), 0)  # Something unseen may move any of them.
        self._refuse_hidden(arguments, args, kwargs, shift, misfit)
        return arguments

    def _bind_loosely(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        arguments = self._defaults | dict(zip(self._positional, args, strict=False))
        arguments |= dict.fromkeys(self._rest, tuple(args[len(self._positional) :]))
        arguments |= {name: value for name, value in kwargs.items() if name in self._keywords}
        extra = {name: value for name, value in kwargs.items() if name not in self._keywords}
        return arguments | {self.extra: extra, RAW: [args, kwargs]}

    def _positions_fit(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether only keywords are amiss, which is no sign that an argument moves."""
        taken, left = self._positional[: len(args)], self._positional[len(args) :]
        return (
            (len(args) == len(taken) or bool(self._rest))
            and not any(name in kwargs for name in taken)
            and all(name in kwargs or name in self._defaults for name in left)
        )

    def _refuse_hidden(
        self,
        arguments: Mapping[str, Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        shift: Shift | None,
        why: str,
    ) -> None:
        moved: set[str] = set()
        if shift and len(args) > shift.start:
            reach = len(args) + shift.added
            moved = {RAW, *self._positional[shift.start : reach]} - kwargs.keys()
            moved.update(self._rest if reach > len(self._positional) else ())
        for name, option in self._needed.items():
            if name in moved or (name != RAW and name not in arguments):
                needed = "each argument's name" if name == RAW else repr(name)
                raise IdentityError(
                    f"{self._task_name}: {option} needs {needed}, which cannot be found, because "
                    f"{why}. {MEND}"
                )

    def _is_ambiguous(self, args: Sequence[Any], kwargs: Mapping[str, Any], shift: Shift) -> bool:
        """Whether a different call could have the same values under the signature's wrong names."""
        if shift.dropped and any(name in kwargs for name in self._positional):
            return True
        for name, value in list(zip(self._positional, args, strict=False))[shift.start :]:
            with suppress(IdentityError):  # A value with no form equals no default.
                if not self.form(name, value):
                    return True
        return False
