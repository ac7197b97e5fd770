"""For tests in which a time limit must strike a body that has begun."""

from celery.worker.request import Request

from tests.support import journal


class AwaitsTheBody(Request):
    """Keeps the worker's loop, which enforces a time limit, waiting until the body has begun."""

    def on_accepted(self, pid, time_accepted):
        super().on_accepted(pid, time_accepted)
        if any(self.time_limits):
            journal.wait_started()
