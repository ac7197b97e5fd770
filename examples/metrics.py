"""Feeds the library's signals to Prometheus. Import this in the workers and in the callers.

Prefork children are separate processes, so set ``PROMETHEUS_MULTIPROC_DIR`` and export with
prometheus_client's ``MultiProcessCollector``. Lock names hold arguments: they make poor labels.
"""

from prometheus_client import Counter, Histogram

from celery_singleton_lock import signals

WAITED = Histogram("singleton_wait_seconds", "Time spent waiting for locks", ["task"])
HELD = Histogram("singleton_hold_seconds", "Time for which locks were held", ["task"])
MERGED = Counter("singleton_merged", "Calls merged into another job", ["task"])
WAITING = Counter("singleton_waiting", "Jobs that could not start at once", ["task"])
LOST = Counter("singleton_lost", "Leases lost while the holder ran", ["task"])


def name(task):
    return task.name if task else "hold"


@signals.lock_acquired.connect
def on_acquired(sender, waited, **_):
    WAITED.labels(name(sender)).observe(waited)


@signals.lock_released.connect
def on_released(sender, held, **_):
    HELD.labels(name(sender)).observe(held)


@signals.call_merged.connect
def on_merged(sender, **_):
    MERGED.labels(name(sender)).inc()


@signals.job_waiting.connect
def on_waiting(sender, **_):
    WAITING.labels(name(sender)).inc()


@signals.lock_lost.connect
def on_lost(sender, **_):
    LOST.labels(name(sender)).inc()
