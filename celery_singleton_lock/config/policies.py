"""What each value of ``on_duplicate`` does. Other code tests a policy's traits, never its name."""

from __future__ import annotations

from typing import Any, NamedTuple


class Policy(NamedTuple):
    name: str
    #: Its calls have an identity, and one of each runs at a time.
    excludes: bool = True
    #: A call claims a run before it is published, so that a duplicate can be merged into that.
    merges: bool = False
    #: A call is merged into a run that has started, and not only into one that is queued.
    joins_running: bool = False
    #: A caller whose call was merged gets ``DuplicateTask``.
    refuses: bool = False
    #: A call takes the place of those that are queued, instead of joining them.
    replaces: bool = False
    #: A call also stops the run that has started.
    restarts: bool = False
    #: Its calls run in the order in which they were made.
    keeps_order: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)


POLICIES = {
    policy.name: policy
    for policy in (
        Policy("join", merges=True, joins_running=True),
        Policy("raise", merges=True, joins_running=True, refuses=True),
        Policy("rerun", merges=True),
        Policy("latest", merges=True, replaces=True),
        Policy("restart", merges=True, replaces=True, restarts=True),
        Policy("wait", keeps_order=True),
        Policy("allow", excludes=False),
    )
}


def named(name: str) -> Policy:
    return POLICIES[name]


def names_with(trait: str) -> str:
    """Lists the policies that have a trait, for an error message: ``"join" or "raise"``."""
    return " or ".join(f'"{name}"' for name, each in POLICIES.items() if getattr(each, trait))
