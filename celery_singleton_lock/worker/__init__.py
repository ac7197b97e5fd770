"""The worker's side.

``main/``     A delivery in the main process. Read ``phase`` first: it names the phases, and
              ``mover`` makes each move. ``watcher`` decides a request's moves, and ``line`` a
              waiter's. ``step`` starts and stops it all, and gives the order of a shutdown.
``pool/``     A delivery in the pool, where it asks for its locks and runs, or returns to wait.
``brokers/``  One class for each kind of broker, which holds messages and gives them back.
``patches/``  Every replaced attribute and private name of Celery, kombu and py-amqp.
``delivery``  Reads a message as the scripts take it, for the main process and the pool alike.
``cancelled`` Stores ``REVOKED`` for a call that ``control.cancel`` has ended.
``startup``   What a worker and its children do as they start, and what is undone at its end.
"""

from . import startup
from .main.request import watch_requests
from .pool.hooks import begin

__all__ = ["begin", "startup", "watch_requests"]
