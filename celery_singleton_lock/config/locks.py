"""Named locks: how they are declared, and how a call's arguments fill their names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from enum import Enum
from functools import cache
from string import Formatter
from typing import Any, NamedTuple
from uuid import UUID

from ..errors import ConfigurationError, IdentityError
from . import rates, values
from .policies import Policy

UNLIMITED = 1_000_000_000
MAX_LOCKS = 100
MAX_NAME = 1024

#: A start may be this many seconds late without delaying the next one. Otherwise the time from each
#: wake-up to its start would add up, and a line would move well below its rate.
_MOST_FORGIVEN_LATENESS = 0.02

_FORMATTER = Formatter()


class Rate(NamedTuple):
    """How a holder's start is spaced from the others'."""

    #: Seconds between two starts. With 0 the holder is exempt from the rate, and goes ahead of the
    #: waiters that the rate holds back.
    interval: float
    #: How many may start at once after a quiet time.
    burst: int = 1
    #: By how many seconds a start may be late without delaying the next one.
    forgiven_lateness: float = 0

    @classmethod
    def of(cls, interval: float, burst: int) -> Rate:
        """The rate of a named lock, which forgives a little lateness. ``min_interval`` forgives
        none.
        """
        return cls(interval, burst, min(interval / 2, _MOST_FORGIVEN_LATENESS))


@dataclass(frozen=True, init=False)
class Lock:
    """A resource that jobs share.

    ``Lock("a")`` admits one holder, ``Lock("a", limit=3)`` three, and ``Lock("a", shared=True)``
    any number of readers. Where holders name different limits the smallest applies, so a plain
    ``"a"`` is the writer to those readers.

    ``Lock("a", rate="10/s")`` spaces its holders' starts evenly, and admits any number unless it
    has a ``limit`` too. With ``burst=5``, five may start at once after a quiet time. For several
    rates, list the lock once with each.
    """

    name: str
    limit: int
    #: A lock that 0.1.1 pickled has no such attribute, and gets this default.
    rate: Rate | None = None

    def __init__(
        self,
        name: str,
        limit: int | None = None,
        *,
        shared: bool = False,
        rate: str | float | None = None,
        burst: int | None = None,
    ) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME:
            raise ConfigurationError(
                f"locks are named by strings of 1 to {MAX_NAME} characters; "
                f"this {type(name).__name__} is not"
            )
        if burst is not None and rate is None:
            raise ConfigurationError(
                'burst needs a rate, such as rate="10/s". For a number of holders, use limit'
            )
        usual = UNLIMITED if values.flag("shared", shared) or rate is not None else 1
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "limit", _count("limit", usual if limit is None else limit))
        object.__setattr__(self, "rate", None if rate is None else _rate(rate, burst))


def _count(name: str, value: object) -> int:
    if not re.fullmatch(r"\s*0*[1-9][0-9]*\s*", str(value)):
        hint = f'. For starts in a time, use rate="{value}"' if "/" in str(value) else ""
        raise ConfigurationError(
            f"a lock's {name} must be a whole number from 1, not {value!r}{hint}"
        )
    return min(int(str(value)), UNLIMITED)


def _rate(rate: object, burst: object) -> Rate:
    interval = rates.seconds_between_starts(rate)
    at_once = _count("burst", 1 if burst is None else burst)
    if at_once * interval > values.LONGEST:
        raise ConfigurationError(f"burst={at_once} is more than rate={rate!r} allows in ten years")
    return Rate.of(interval, at_once)


def min_interval_rate(policy: Policy, min_interval: float, *, exempt: bool) -> Rate | None:
    """Expresses ``min_interval`` as a rate on the job's own record.

    Returns None under "join" and "raise", where calls within the interval are merged into the last
    run instead. An ``exempt`` holder does not wait for the rate: a retry, a direct call, or a call
    that gives its own ``on_duplicate``.
    """
    if not min_interval or policy.joins_running:
        return None
    return Rate(0 if exempt else min_interval)


class PermitSpec(NamedTuple):
    """Describes one permit that a holder asks for, in a named lock or in a job."""

    #: The lock's name, or the job's identity.
    name: str
    limit: int = 1
    #: What logs and errors call the lock. It never contains a task's arguments.
    label: str = "its job"
    #: The job's task. A named lock has none.
    task: str | None = None
    #: The slowest rate that the holder has named for this lock, and any others. All of them apply.
    rate: Rate | None = None
    other_rates: tuple[Rate, ...] = ()

    def with_rates(self, named: Iterable[Rate]) -> PermitSpec:
        slowest, *others = sorted(set(named), reverse=True)
        return self._replace(rate=slowest, other_rates=tuple(others))

    @property
    def rates(self) -> tuple[Rate, ...]:
        return (self.rate, *self.other_rates) if self.rate else ()

    @property
    def lock(self) -> str | None:
        """The lock's name, or None if the permit is in a job."""
        return None if self.task else self.name


def declared(locks: Any) -> tuple[Lock, ...]:
    """Checks locks as a user gives them: a list of names and ``Lock`` objects, or a single one."""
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
    """Splits a template into each stretch of literal text, with the field and the format after
    it."""
    try:
        pieces = list(_FORMATTER.parse(template))
    except ValueError as error:
        raise ConfigurationError(f"the lock {template!r} is not a template: {error}") from None
    if any(conversion or "{" in (spec or "") for *_, spec, conversion in pieces):
        raise ConfigurationError(f"the lock {template!r} may not use !r, !s, !a or a nested field")
    return [(text, field, spec or "") for text, field, spec, _ in pieces]


def parameters_in(template: str) -> set[str]:
    """The parameters that a template names: ``"{order[id]}"`` names ``order``."""
    return {re.split(r"[.\[]", field)[0] for _, field, _ in _pieces(template) if field is not None}


def _field(field: str, arguments: Mapping[str, Any]) -> Any:
    """The value of one field of a template. It raises ``TypeError`` for a type whose text might
    differ between caller and worker.
    """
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


def permit_specs(
    locks: Sequence[Lock], arguments: Mapping[str, Any] | None = None
) -> list[PermitSpec]:
    """Returns the permits to take, in the order in which a holder lines up for them.

    ``arguments`` fill the templates. Without them, the names are taken literally.

    The lock with the smallest limit comes first. Between equal limits, a lock with a rate comes
    first, and then one whose name depends on the call. A lock that is named twice gets the smaller
    limit, and both rates.
    """
    ranked, rates_of = [], dict[str, list[Rate]]()
    for number, lock in enumerate(locks, 1):
        # A literal name is often an f-string of a task's arguments, so the label leaves it out.
        if arguments is None:
            name, label = lock.name, "its lock" if len(locks) == 1 else f"its lock number {number}"
        else:
            name, label = _fill(lock.name, arguments), f"the lock {lock.name!r}"
        ranked.append((lock.limit, not lock.rate, name == lock.name, name, label))
        if lock.rate:
            rates_of.setdefault(name, []).append(lock.rate)
    unique: dict[str, PermitSpec] = {}
    for limit, _, _, name, label in sorted(ranked):
        unique.setdefault(name, PermitSpec(name, limit, label))
    for name, named_rates in rates_of.items():
        unique[name] = unique[name].with_rates(named_rates)
    return list(unique.values())


def named(names: tuple[str | Lock, ...]) -> list[PermitSpec]:
    """The permits for locks whose names are literal, as in ``hold()``."""
    if not names or any(isinstance(name, (int, float)) for name in names):
        raise ConfigurationError('name the locks by strings, as in hold("account:7", wait=10)')
    return permit_specs(declared(names[0] if len(names) == 1 else names))
