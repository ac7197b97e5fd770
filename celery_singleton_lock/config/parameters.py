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

#: A key among a call's bound arguments. It holds the whole ``[args, kwargs]``, and is present only
#: if the named parameters alone might not tell this call from another.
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
        # This is bind=True on a wrapper that takes `self`, around a function with no parameters.
        # Python finds no parameter to bind `self` to.
        except ValueError:
            self._signature = signature_of(lambda *args, **kwargs: None)
        self.wrappers = Wrappers(run)
        parameters = self._signature.parameters.values()

        def of_kind(*kinds: object) -> list[str]:
            return [p.name for p in parameters if p.kind in kinds]

        self.names = [p.name for p in parameters]
        self._positional = of_kind(_P.POSITIONAL_ONLY, _P.POSITIONAL_OR_KEYWORD)
        self._keywords = set(of_kind(_P.POSITIONAL_OR_KEYWORD, _P.KEYWORD_ONLY))
        self._rest = of_kind(_P.VAR_POSITIONAL)
        #: The key, among a call's bound arguments, of the keywords that name no parameter.
        self.extra = next(iter(of_kind(_P.VAR_KEYWORD)), "**")
        #: Whether all parameters are positional and unmoved, so that ``bind`` can simply zip.
        self._simple = self.names == self._positional and not self.wrappers.shift
        #: Each parameter whose value must be found in every call, with the option that uses it.
        self._required_by: dict[str, str] = {}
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
        """Notes that ``option`` uses these parameters, so that ``bind`` refuses a call in which one
        of them cannot be found. It raises if the task has no such parameter.
        """
        for name in names:
            if name not in self.names:
                raise ConfigurationError(
                    f"{option} names {name!r}, which is not a parameter of the task "
                    f"(it has: {', '.join(self.names) or 'none'}). Name one of those, or add it to "
                    "the function with a default. A decorator hides the function's parameters "
                    "unless it uses functools.wraps."
                )
            self._required_by.setdefault(name, option)

    def require_positions(self, option: str) -> None:
        """Makes ``bind`` refuse a call with a positional argument whose parameter it cannot
        tell."""
        self._required_by[RAW] = option

    def is_default(self, name: str, value: Any) -> bool:
        return self._defaults.get(name, _P.empty) is value

    def form(self, name: str, value: Any) -> str:
        """Returns the value's form, or "" for a value that equals the parameter's default."""
        if name in self._defaults and self.is_default(name, value):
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
        """For ``doctor``: the parameters that an option uses, and whose positions a decorator's
        wrapper moves or may move.

        ``all_count`` says that every argument is part of the identity. Then giving an argument the
        wrong name does harm only if that parameter has a default, because an argument that equals
        its default is left out of the identity.
        """
        shift, wrappers = self.wrappers.shift, self.wrappers
        start = shift.start if shift and wrappers.understood else 0
        exposed = [*self._positional[start:], *self._rest] if wrappers.may_move else []
        if RAW in self._required_by:
            return exposed
        # bind() already handles a move that could be read from the wrapper's code.
        unseen = all_count and not wrappers.understood
        optional = self._defaults.keys() & self._positional if unseen else ()
        return [name for name in exposed if name in self._required_by or name in optional]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The parameters' values in this call, defaults included, and perhaps ``RAW``."""
        if self._simple and not kwargs and len(args) == len(self.names):
            return dict(zip(self.names, args, strict=True))
        try:
            arguments = self._defaults | self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            why_not_bound = f"the call does not fit the task's signature ({error})"
        else:
            if (shift := self.wrappers.shift) and len(args) > shift.start:
                self._refuse_hidden(arguments, args, kwargs, shift, "a decorator moves arguments")
                if self._is_ambiguous(args, kwargs, shift):
                    arguments[RAW] = [args, kwargs]
            return arguments
        arguments = self._bind_loosely(args, kwargs)
        shift = self.wrappers.shift
        if not self.wrappers.understood and not self._positions_fit(args, kwargs):
            # A wrapper that could not be read may move any of the positional arguments.
            shift = Shift(0, len(self._positional), 0)
        self._refuse_hidden(arguments, args, kwargs, shift, why_not_bound)
        return arguments

    def left_out(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[set[str], set[str]]:
        """The parameters that these arguments give no value, and those of them that have no
        default either. Both are empty if there is an argument that no parameter takes.
        """
        try:
            names = set(self.names) - self._signature.bind_partial(*args, **kwargs).arguments.keys()
        except TypeError:
            return set(), set()
        return names, names - self._defaults.keys()

    def completed(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], missing: set[str]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """The arguments, with None for each ``missing`` parameter, so that they fit the signature.
        Keywords are used where possible, because a decorator may move positional arguments.
        """
        positional_only = [None] * len(missing - self._keywords)
        return [*args, *positional_only], {**kwargs, **dict.fromkeys(missing & self._keywords)}

    def _bind_loosely(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Binds a call that does not fit the signature as far as it can, and adds ``RAW``."""
        arguments = self._defaults | dict(zip(self._positional, args, strict=False))
        arguments |= dict.fromkeys(self._rest, tuple(args[len(self._positional) :]))
        arguments |= {name: value for name, value in kwargs.items() if name in self._keywords}
        extra = {name: value for name, value in kwargs.items() if name not in self._keywords}
        return arguments | {self.extra: extra, RAW: [args, kwargs]}

    def _positions_fit(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether the positional arguments fit the signature. If they do, a call that does not fit
        has only a wrong keyword, which is no sign that a wrapper moves arguments.
        """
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
        """Raises ``IdentityError`` if a parameter that an option uses is missing from the call, or
        is at a position that ``shift`` moves. ``why`` goes into the message.
        """
        moved: set[str] = set()
        if shift and len(args) > shift.start:
            reach = len(args) + shift.added
            moved = {RAW, *self._positional[shift.start : reach]} - kwargs.keys()
            moved.update(self._rest if reach > len(self._positional) else ())
        for name, option in self._required_by.items():
            if name in moved or (name != RAW and name not in arguments):
                needed = "each argument's name" if name == RAW else repr(name)
                raise IdentityError(
                    f"{self._task_name}: {option} needs {needed}, which cannot be found, because "
                    f"{why}. {MEND}"
                )

    def _is_ambiguous(self, args: Sequence[Any], kwargs: Mapping[str, Any], shift: Shift) -> bool:
        """Whether two different calls could bind to the same values. A wrapper moves the arguments,
        so the signature gives them the wrong names, and one may equal the wrong default.
        """
        if shift.dropped and any(name in kwargs for name in self._positional):
            return True
        for name, value in list(zip(self._positional, args, strict=False))[shift.start :]:
            with suppress(IdentityError):  # A value with no form equals no default.
                if not self.form(name, value):
                    return True
        return False
