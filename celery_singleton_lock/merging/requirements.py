"""Works out what a call requires of a run that it is merged into: its value, its outcome, or
nothing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend

from ..store import Requirement

if TYPE_CHECKING:
    from celery import Task


def stores_results(task: Task) -> bool:
    return not isinstance(task.backend, DisabledBackend)


def shares_results(task: Task) -> bool:
    """Whether anyone but the caller can read a result."""
    return not isinstance(task.backend, (DisabledBackend, RPCBackend))


def requirement_of(
    *, is_read: bool, passes_value: bool = False, is_observed: bool = False
) -> Requirement:
    """Returns "value" if the call needs the run's return value, "outcome" if it only needs to know
    whether the run succeeded, and None if nothing depends on the run.

    ``is_read``: someone may fetch a result under its id. ``passes_value``: a next step or a chord
    takes its value. ``is_observed``: something else happens when it succeeds or fails.
    """
    return "value" if is_read or passes_value else "outcome" if is_observed else None
