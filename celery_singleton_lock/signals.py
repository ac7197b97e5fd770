"""Celery-style signals. The sender is the task, or ``None`` for ``hold()``.

``locks`` and ``lock`` are the names of named locks; a job's own identity is not among them.
"""

from celery.utils.dispatch import Signal

#: A body is about to start. ``waited`` is the seconds since it first found a lock taken.
lock_acquired = Signal(name="lock_acquired", providing_args={"task_id", "locks", "waited"})

#: A holder has released its locks. ``held`` is the seconds since it took its locks.
lock_released = Signal(name="lock_released", providing_args={"task_id", "locks", "held"})

#: A holder has lost its locks while it ran. Sent from a background thread.
lock_lost = Signal(name="lock_lost", providing_args={"task_id", "locks", "held", "reason"})

#: A call was merged into the job ``into``, which is ``None`` if a newer call replaced it.
#: ``task_id`` is ``None`` if the call sent no message.
call_merged = Signal(name="call_merged", providing_args={"task_id", "into"})

#: A job cannot start yet. ``lock`` is ``None`` if it waits for its own job or for Redis.
job_waiting = Signal(name="job_waiting", providing_args={"task_id", "lock"})

#: A worker has met a job whose last ``worker`` died in mid-run. It runs again, or fails with
#: ``JobLost``.
job_recovered = Signal(name="job_recovered", providing_args={"task_id", "worker", "runs_again"})
