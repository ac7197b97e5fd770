"""The worker's side.

In the main process a message becomes a ``request``. It may wait in ``line``, and then for its
``start``. In the pool it makes its ``attempt``, and comes back to the line if a lock is taken.
It stays unacknowledged, in ``custody``, until it is over. A prefork child has its parent's
``cover``. ``step`` ties these together, and ``brokers`` hides how brokers differ.
Monitors see it all through ``events`` and ``inspection``. ``startup`` has what lasts as long as
the worker, and ``patches`` what is replaced in Celery.
"""

from . import startup
from .main.request import watch_requests
from .pool.hooks import begin

__all__ = ["begin", "startup", "watch_requests"]
