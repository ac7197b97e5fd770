"""Feeds the library's signals to Prometheus. Import this in the workers and in the callers.

Prefork children are separate processes, so set ``PROMETHEUS_MULTIPROC_DIR`` and export with
prometheus_client's ``MultiProcessCollector``. Lock names hold arguments: they make poor labels.

Only the workers know who waits now. In the one process that exports, have them asked at each
scrape: ``registry.register(Waiters(app))``.
"""

from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily

from celery_singleton_lock import signals

WAITED = Histogram("singleton_wait_seconds", "Time spent waiting for locks", ["task"])
HELD = Histogram("singleton_hold_seconds", "Time for which locks were held", ["task"])
MERGED = Counter("singleton_merged", "Calls merged into another job", ["task"])
WAITING = Counter("singleton_waiting", "Jobs that could not start at once", ["task"])
LOST = Counter("singleton_lost", "Leases lost while the holder ran", ["task"])
RECOVERED = Counter("singleton_recovered", "Jobs whose worker died in mid-run", ["task"])


class Waiters:
    """A collector. ``waits_for`` is a lock's template, so it makes a good label."""

    def __init__(self, app, timeout=1.0):
        self.app, self.timeout = app, timeout

    def describe(self):
        labels = ["worker", "task", "waits_for"]
        return [
            GaugeMetricFamily("singleton_waiters", "Jobs that wait now", labels=labels),
            GaugeMetricFamily("singleton_oldest_waiter_seconds", "Its wait so far", labels=labels),
        ]

    def collect(self):
        count, oldest = self.describe()
        replies = self.app.control.broadcast("singleton_waiting", reply=True, timeout=self.timeout)
        for reply in replies:
            for worker, lines in reply.items():
                # A worker without this library answers with an error.
                for line in lines if isinstance(lines, list) else ():
                    labels = [worker, line["task"], line["waits_for"]]
                    count.add_metric(labels, line["count"])
                    oldest.add_metric(labels, line["oldest"])
        return [count, oldest]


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


@signals.job_recovered.connect
def on_recovered(sender, **_):
    RECOVERED.labels(name(sender)).inc()
