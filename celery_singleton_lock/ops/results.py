"""What the functions in ``control`` return."""

from __future__ import annotations

from dataclasses import dataclass

from ..store.admin import Entry, Freed
from .status import LockStatus


@dataclass
class ListedEntry(Entry):
    """A job, or a holder of a named lock, in a ``Listing``."""

    #: How many wait behind it. For a job, that is summed over all of its locks.
    waiters: int = 0


@dataclass(frozen=True)
class Listing:
    """The jobs and locks that Redis knows of."""

    #: One entry for each message, and for each ``hold()`` that waits.
    jobs: list[ListedEntry]
    #: One entry for each holder of each named lock.
    locks: list[ListedEntry]
    pauses: list[Entry]
    #: Seconds for which no lock may be granted, because Redis has forgotten its locks.
    grace: float
    #: The keys that cannot be read. The jobs that need one wait until it is deleted.
    unreadable: list[str]


@dataclass(frozen=True)
class Pause:
    """The pause of a task or a lock, as ``pause()`` has left it."""

    #: Until it ends, or None if it lasts until ``resume()``. It is 0 if there is no pause.
    seconds_left: float | None
    #: Whether it was paused for longer already, so that this call changed nothing.
    was_longer: bool
    #: The pause as ``status()`` shows it. None if there is none, as after a pause for 0 seconds.
    entry: Entry | None


@dataclass(frozen=True)
class Release:
    """What ``release()`` did. It is true if something was released and nothing was refused."""

    #: Each holder, queued job or ``min_interval`` that it tried to release. A holder that seems
    #: alive is ``"refused"``, and one that had let go by then is ``"gone"``.
    outcomes: list[tuple[Entry, Freed]]
    #: The target's status just before.
    before: LockStatus

    @property
    def released(self) -> list[Entry]:
        return [entry for entry, outcome in self.outcomes if outcome == "released"]

    @property
    def refused(self) -> list[Entry]:
        return [entry for entry, outcome in self.outcomes if outcome == "refused"]

    def __bool__(self) -> bool:
        return bool(self.released) and not self.refused


@dataclass
class Sweep:
    """What ``sweep()`` did, or in a dry run would have done. Keys are given without the prefix."""

    dry_run: bool
    #: How many keys it found under the prefix.
    checked: int
    deleted: list[str]
    #: The keys whose TTL it set or removed.
    repaired: list[str]
    #: The keys that have no readable deadline, and that it left alone.
    foreign: list[str]
