"""What the ``celery singleton`` commands do, as functions.

A target is a task, a ``Lock``, an ``AsyncResult``, or a string. A string is a task's name if the
app has such a task, and otherwise a lock's name or a task id. ``app`` is by default the target's
own app, or else the current one.

The functions raise ``ConfigurationError`` for a wrong target or time, ``IdentityError`` for
arguments that name no job, and ``LockUnavailable`` if Redis cannot be used.
"""

from .ops.cancelling import CancelledCall
from .ops.control import cancel, doctor, listing, pause, release, resume, status, sweep
from .ops.doctor import Finding
from .ops.results import ListedEntry, Listing, Pause, Release, Sweep
from .store.admin import Entry

__all__ = [
    "CancelledCall",
    "Entry",
    "Finding",
    "ListedEntry",
    "Listing",
    "Pause",
    "Release",
    "Sweep",
    "cancel",
    "doctor",
    "listing",
    "pause",
    "release",
    "resume",
    "status",
    "sweep",
]
