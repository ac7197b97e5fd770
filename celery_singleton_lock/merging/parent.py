"""Finds the run that a call is made from. A call is never merged into that run, so a task can call
itself.
"""

from __future__ import annotations

import threading

from ..locking import lease
from ..locking.lease import Grant
from ..runtime import green


def running_job() -> str | None:
    """The task id of the delivered singleton job that this code is part of."""
    for each in lease.entered():
        if isinstance(each, Grant) and each.run:
            return each.holder.task_id
    return (
        _in_main_thread.holder.task_id
        if _in_main_thread and not _in_main_thread.release_call
        else None
    )


#: The last run that started on the main thread. Prefork and solo run one job at a time there, so a
#: call from any other thread is taken to come from a thread that this job started.
_in_main_thread: Grant | None = None


def note_start(grant: Grant) -> None:
    """Called as a run starts, to remember it if it runs on the process's main thread."""
    global _in_main_thread  # noqa: PLW0603
    if threading.current_thread() is threading.main_thread() and not green.library():
        _in_main_thread = grant
