"""Named locks: how they are declared, and how a call's arguments fill their names."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from enum import Enum
from functools import cache
from string import Formatter
from typing import Any, NamedTuple
from uuid import UUID

from ..errors import ConfigurationError, IdentityError
from . import values

UNLIMITED = 1_000_000_000
MAX_LOCKS = 100
MAX_NAME = 1024

_FORMATTER = Formatter()


@dataclass(frozen=True, init=False)
class Lock:
    """A resource that jobs share.

    ``Lock("a")`` admits one holder, ``Lock("a", limit=3)`` three, and ``Lock("a", shared=True)``
    any number of readers. Where holders name different limits the smallest applies, so a plain
    ``"a"`` is the writer to those readers.
    """

    name: str
    limit: int

    def __init__(self, name: str, limit: int | None = None, *, shared: bool = False) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME:
            raise ConfigurationError(
                f"locks are named by strings of 1 to {MAX_NAME} characters; "
                f"this {type(name).__name__} is not"
            )
        usual = UNLIMITED if values.flag("shared", shared) else 1
        limit = usual if limit is None else limit
        if not re.fullmatch(r"\s*0*[1-9][0-9]*\s*", str(limit)):
            raise ConfigurationError(f"a lock's limit must be a whole number from 1, not {limit!r}")
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "limit", min(int(limit), UNLIMITED))


class Need(NamedTuple):
    """A seat that a holder needs: in a named lock, or in a job."""

    #: The lock's name, or the job's identity.
    name: str
    limit: int = 1
    #: What logs and errors call it, so it is free of arguments.
    label: str = "its job"
    #: The job's task. A named lock has none.
    task: str | None = None

    @property
    def lock(self) -> str | None:
        return None if self.task else self.name


def declared(locks: Any) -> tuple[Lock, ...]:
    """Locks as a user lists them: names and ``Lock`` objects, or a single one."""
    if isinstance(locks, (str, Lock)):
        locks = [locks]
    if not isinstance(locks, (list, tuple, set, frozenset)) or len(locks) > MAX_LOCKS:
        raise ConfigurationError(
            f"locks must be a list of at most {MAX_LOCKS} names or Lock objects, "
            'such as ["account:{account_id}"]'
        )
    return tuple(lock if isinstance(lock, Lock) else Lock(lock) for lock in locks)


@cache
def _pieces(template: str) -> list[tuple[str, str | None, str]]:
    """Each run of text, with the field and format that follow it."""
    try:
        pieces = list(_FORMATTER.parse(template))
    except ValueError as error:
        raise ConfigurationError(f"the lock {template!r} is not a template: {error}") from None
    if any(conversion or "{" in (spec or "") for *_, spec, conversion in pieces):
        raise ConfigurationError(f"the lock {template!r} may not use !r, !s, !a or a nested field")
    return [(text, field, spec or "") for text, field, spec, _ in pieces]


def parameters_in(template: str) -> set[str]:
    return {re.split(r"[.\[]", field)[0] for _, field, _ in _pieces(template) if field is not None}


def _field(field: str, arguments: Mapping[str, Any]) -> Any:
    value = (
        arguments[field] if field in arguments else _FORMATTER.get_field(field, (), arguments)[0]
    )
    if isinstance(value, Enum):
        value = value.value
    if value is not None and not isinstance(value, (str, int, float, Decimal, UUID, date, time)):
        raise TypeError
    return value


def _fill(template: str, arguments: Mapping[str, Any]) -> str:
    name = ""
    try:
        for text, field, spec in _pieces(template):
            name += text + format(_field(field, arguments), spec) if field else text
    except (LookupError, AttributeError, TypeError, ValueError):
        raise IdentityError(
            f"this call cannot fill the lock {template!r}: each field must exist, and be a string, "
            "a number, a UUID, a date or None. A dict's or a model's is written {a[b]}"
        ) from None
    if len(name) > MAX_NAME:
        raise IdentityError(
            f"this call makes the lock {template!r} over {MAX_NAME} characters long"
        )
    return name


def needs(locks: Sequence[Lock], arguments: Mapping[str, Any] | None = None) -> list[Need]:
    """The seats to take, in the order to line up for them. Without arguments, names are literal.

    The narrowest comes first. Between equal limits, that is the one that depends on the call.
    """
    ranked = []
    for number, lock in enumerate(locks, 1):
        if arguments is None:  # Such a name is often an f-string of a task's arguments.
            name, label = lock.name, "its lock" if len(locks) == 1 else f"its lock number {number}"
        else:
            name, label = _fill(lock.name, arguments), f"the lock {lock.name!r}"
        ranked.append((lock.limit, name == lock.name, name, label))
    unique: dict[str, Need] = {}
    for limit, _, name, label in sorted(ranked):
        unique.setdefault(name, Need(name, limit, label))
    return list(unique.values())


def named(names: tuple[str | Lock, ...]) -> list[Need]:
    """The seats for locks whose names are literal, as in ``hold()``."""
    if not names or any(isinstance(name, (int, float)) for name in names):
        raise ConfigurationError('name the locks by strings, as in hold("account:7", wait=10)')
    return needs(declared(names[0] if len(names) == 1 else names))
