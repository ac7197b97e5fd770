"""The worker's side.

In the main process a message gets its token (``request``), and may wait in ``line``. In the pool
it makes its ``attempt``, or is ``put_off``. A prefork child has the main process's ``cover``.
"""

from . import startup
from .hooks import begin, release
from .request import watch_requests

__all__ = ["begin", "release", "startup", "watch_requests"]
