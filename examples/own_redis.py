"""A Redis for one example, which never touches a broker that the shell names."""

import contextlib
import os
from collections.abc import Iterator

from celery import Celery

from harness import Journal, RedisServer


@contextlib.contextmanager
def own_redis(app: Celery) -> Iterator[RedisServer]:
    """Points the app, the journal and any worker that starts in the block at a new server."""
    with RedisServer() as redis:
        # The environment is read by the workers, and Celery prefers it to any setting.
        for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND"):
            os.environ.pop(f"CELERY_{name}", None)
        os.environ.update({"REDIS_URL": redis.url, Journal.VARIABLE: str(redis.directory)})
        app.conf.update(broker_url=redis.url, result_backend=redis.url)
        yield redis
