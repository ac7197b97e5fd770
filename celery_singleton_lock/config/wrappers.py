"""Finds out what a task's decorators do to the positions of its arguments.

``functools.wraps`` shows the inner function's signature, even if the wrapper supplies an argument
and so moves the others along. Only the wrapper's code shows that. What is read from the code only
decides whether a position can be trusted. It is never used to give a parameter its value.
"""

from __future__ import annotations

import inspect
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from .bytecode import Arguments, Unreadable, passed_on


class Shift(NamedTuple):
    """How wrappers move positional arguments. From the position ``start`` on, an argument may move
    right by up to ``added`` places, or left by up to ``dropped``.
    """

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
        #: How the wrappers that could be read move a call's arguments. None if they move none.
        self.shift: Shift | None = None
        #: The names of the wrappers that move arguments, or that could not be read.
        self.may_move: list[str] = []
        #: True if the task has wrappers besides Celery's, and every one of them could be read.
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
                    self.may_move.append(_name(layer))
                else:
                    if shift:  # A call's positions are counted without `self`.
                        self.shift = shift._replace(start=max(shift.start - bound, 0)).plus(
                            self.shift
                        )
                        self.may_move.append(_name(layer))
                self.understood = readable
            layer = inner


def _declares_signature(layer: Any, inner: Any) -> bool:
    """Whether a wrapper states its own parameters in ``__signature__``. One that
    ``functools.wraps`` has merely copied from the inner function does not count.
    """
    own = getattr(layer, "__signature__", None)
    return own is not None and own is not getattr(inner, "__signature__", None)


def _is_celerys(layer: Any) -> bool:
    """Whether it is Celery's wrapper for ``autoretry_for`` or ``pydantic=True``. These move
    nothing.
    """
    return type(layer) is FunctionType and layer.__globals__.get("__package__") == "celery.app"


def _name(layer: Any) -> str:
    if type(layer) is FunctionType:  # Its __name__ and __module__ are the inner function's.
        return f"{layer.__code__.co_name}() in {layer.__globals__.get('__name__')}"
    return type(layer).__name__


def _shift_by(wrapper: Any, inner: Any) -> Shift | None:
    """How a wrapper moves arguments. It can be read only if it holds ``inner`` in its closure."""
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
    # No argument has moved. A parameter that is not passed on is taken to have been converted in
    # its place, as in f(int(x)), provided that the number of arguments is the same.
    left_out = [name for name in taken if name not in given]
    if left_out and (len(given) != len(taken) or left_out[-1].startswith("*")):
        raise Unreadable
    return None
