"""What a task's decorators do to the positions of its arguments.

``functools.wraps`` shows the inner function's signature, also where the wrapper supplies an
argument and so moves the others along. Only the wrapper's code tells. What is read there decides
whether a position is trusted, and never gives a parameter its value.
"""

from __future__ import annotations

import inspect
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from .bytecode import Arguments, Unreadable, passed_on


class Shift(NamedTuple):
    """From the position ``start`` on, arguments move: up by ``added``, down by ``dropped``."""

    start: int
    added: int
    dropped: int

    def plus(self, other: Shift | None) -> Shift:
        if not other:
            return self
        start = min(self.start, other.start)
        return Shift(start, self.added + other.added, self.dropped + other.dropped)


class Wrappers:
    """The layers between ``task.run`` and the function whose signature it shows."""

    def __init__(self, run: Any) -> None:
        #: How they are known to move a call's arguments.
        self.shift: Shift | None = None
        #: The names of those that move arguments, or may.
        self.suspects: list[str] = []
        #: Whether there are any besides Celery's, and each could be read.
        self.understood = False
        readable, bound, layer = True, 0, run
        inspect.unwrap(run)  # Raises if the layers form a loop.
        while True:
            if type(layer) is MethodType:  # Not isinstance: wrapt's proxies pass that.
                bound, layer = bound + 1, layer.__func__
                continue
            inner = getattr(layer, "__wrapped__", None)
            if inner is None or _declares_signature(layer, inner):
                break
            if not _is_celerys(layer):
                try:
                    shift = _shift_by(layer, inner)
                except Unreadable:
                    readable = False
                    self.suspects.append(_name(layer))
                else:
                    if shift:  # A call's positions are counted without `self`.
                        self.shift = shift._replace(start=max(shift.start - bound, 0)).plus(
                            self.shift
                        )
                        self.suspects.append(_name(layer))
                self.understood = readable
            layer = inner


def _declares_signature(layer: Any, inner: Any) -> bool:
    """``functools.wraps`` copies the inner function's ``__signature__``, which declares nothing."""
    own = getattr(layer, "__signature__", None)
    return own is not None and own is not getattr(inner, "__signature__", None)


def _is_celerys(layer: Any) -> bool:
    """Those of ``autoretry_for`` and ``pydantic=True``, which move nothing."""
    return type(layer) is FunctionType and layer.__globals__.get("__package__") == "celery.app"


def _name(layer: Any) -> str:
    if type(layer) is FunctionType:  # Its __name__ and __module__ are the inner function's.
        return f"{layer.__code__.co_name}() in {layer.__globals__.get('__name__')}"
    return type(layer).__name__


def _shift_by(wrapper: Any, inner: Any) -> Shift | None:
    if type(wrapper) is not FunctionType:
        raise Unreadable
    for name, cell in zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            if cell.cell_contents is inner:
                return _shift_in(wrapper.__code__, name)
    raise Unreadable


@cache
def _shift_in(code: CodeType, inner: str) -> Shift | None:
    """How the function of ``code`` moves its arguments, where it calls the variable ``inner``."""
    own = code.co_varnames[: code.co_argcount]
    has_rest = code.co_flags & inspect.CO_VARARGS
    rest = code.co_varnames[code.co_argcount + code.co_kwonlyargcount] if has_rest else None
    calls, assigned = passed_on(code, inner, rest)
    if not calls:
        raise Unreadable
    shift = None
    for given in (*calls, *((*own, *items) for items in assigned)):
        if moved := _shift_between((*own, f"*{rest}") if rest else own, given):
            shift = moved.plus(shift)
    return shift


def _shift_between(taken: Arguments, given: Arguments) -> Shift | None:
    """Compares a wrapper's positional parameters with the positional arguments that it gives."""
    if any(text.startswith("*") and text not in taken for text in given):
        raise Unreadable
    moves = [(taken.index(text), place) for place, text in enumerate(given) if text in taken]
    if moves := [(old, new) for old, new in moves if old != new]:
        steps = [0, *(new - old for old, new in moves)]
        return Shift(min(map(min, moves)), max(steps), -min(steps))
    # An argument that is not passed on as it came may have been converted in its place.
    left_out = [name for name in taken if name not in given]
    if left_out and (len(given) != len(taken) or left_out[-1].startswith("*")):
        raise Unreadable
    return None
