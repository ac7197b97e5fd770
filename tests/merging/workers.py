"""Keeps a worker from acting before a test has made all its calls."""

import contextlib


@contextlib.contextmanager
def frozen(worker):
    """No countdown ends inside the block, however long the calls in it take."""
    worker.freeze()
    try:
        yield
    finally:
        worker.thaw()
