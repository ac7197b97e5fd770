"""Celery-style signals. The sender is the task, or ``None`` for ``hold()``.

``locks`` and ``lock`` are the names of named locks; a job's own identity is not among them.
"""

from typing import Any

from celery.utils.dispatch import Signal


class _Signal(Signal):
    #: Whether a receiver was ever connected. Until then, a job need not prepare or send the signal.
    is_in_use = False

    def connect(self, *args: Any, **kwargs: Any) -> Any:
        self.is_in_use = True
        return super().connect(*args, **kwargs)


#: A body is about to start. ``waited`` is the seconds since it first found a lock taken.
lock_acquired = _Signal(name="lock_acquired", providing_args={"task_id", "locks", "waited"})

#: A holder has released its locks. ``held`` is the seconds since it took its locks.
lock_released = _Signal(name="lock_released", providing_args={"task_id", "locks", "held"})

#: A holder has lost its locks while it ran. Sent from a background thread.
lock_lost = _Signal(name="lock_lost", providing_args={"task_id", "locks", "held", "reason"})

#: A call was merged into the job ``into``, which is ``None`` if a newer call replaced it.
#: ``task_id`` is ``None`` if the call sent no message.
call_merged = _Signal(name="call_merged", providing_args={"task_id", "into"})

#: A job cannot start yet. ``lock`` is ``None`` if it waits for its own job or for Redis.
job_waiting = _Signal(name="job_waiting", providing_args={"task_id", "lock"})

#: A worker has met a job whose last ``worker`` died in mid-run. It runs again, or fails with
#: ``JobLost``.
job_recovered = _Signal(name="job_recovered", providing_args={"task_id", "worker", "runs_again"})
