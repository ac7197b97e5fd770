"""The checks with which a patch begins. Each raises ``Changed`` if the other library is not as the
patch expects, and that exception's text goes into the warning about the failed patch."""

from __future__ import annotations

import importlib
import inspect
import re
from collections.abc import Callable
from typing import Any


class Changed(Exception):
    """Another library is not as a patch expects."""


def _name_of(owner: Any) -> str:
    return str(getattr(owner, "__name__", type(owner).__name__))


def expect_attributes(owner: Any, *names: str) -> None:
    for name in names:
        try:
            # Not getattr(): a property may raise until the worker has started.
            inspect.getattr_static(owner, name)
        except AttributeError:
            raise Changed(f"{_name_of(owner)} has no {name}") from None


def expect_settable(cls: type, name: str) -> None:
    expect_attributes(cls, name)
    if isinstance(found := getattr(cls, name), property) and not found.fset:
        raise Changed(f"{name} of {cls.__name__} cannot be set")


def expect_parameters(function: Callable[..., Any], *names: str) -> None:
    """Expects that the function can be called with these keywords."""
    parameters = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        for name in names:
            if name not in parameters:
                raise Changed(f"{_name_of(function)} takes no {name}")


def expect_module_to_use(module: str, *names: str) -> None:
    """Expects ``.name`` somewhere in the module's source, for each of these names.

    This checks the attributes of objects that do not exist yet, and that the other library still
    reads an attribute which a patch replaces. It passes if the module's source is not installed.
    """
    try:
        source = inspect.getsource(importlib.import_module(module))
    except OSError:
        return
    for name in names:
        if not re.search(rf"\.{name}\b", source):
            raise Changed(f"{module} does not use {name}")


def expect_function_to_use(function: Callable[..., Any], *names: str) -> None:
    """Expects each name in the function's compiled code, as an attribute or as a string."""
    code = inspect.unwrap(function).__code__
    # Python compiles the keys of a dict literal into one tuple.
    constants = [c for each in code.co_consts for c in (each if type(each) is tuple else [each])]
    for name in names:
        if name not in (*code.co_names, *constants):
            raise Changed(f"{_name_of(function)} does not use {name}")


def replace(owner: Any, name: str, make: Callable[[Any], Any]) -> None:
    """Sets an attribute to ``make(its present value)``, and checks that the new value stays."""
    expect_attributes(owner, name)
    setattr(owner, name, new := make(getattr(owner, name)))
    if getattr(owner, name) is not new:
        raise Changed(f"{name} of {_name_of(owner)} cannot be replaced")
