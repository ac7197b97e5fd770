"""Runs embedded workers one after another, and prints what they have left in this process.

Usage: python -m tests.support.embedded_workers POOL COUNT TASK
"""

import asyncio
import gc
import json
import sys
import threading

import psutil
from celery import Task
from celery.contrib.testing.worker import start_worker
from celery.worker import WorkController
from redis import Redis

from celery_singleton_lock import SingletonTask, hold
from tests.support import TIMEOUT
from tests.support.apps import app_from_environment


def main(pool: str, count: int, kind: str) -> None:
    app = app_from_environment()
    app.conf.imports = []
    options = {"singleton": {"base": SingletonTask, "on_duplicate": "restart"}, "plain": {}}[kind]

    async def hold_a_lock():
        async with hold("inner", app=app):
            pass

    @app.task(name="job", **{"base": Task} | options)
    def job():
        if kind == "singleton":
            asyncio.run(hold_a_lock())
        return "done"

    for _ in range(count):
        with start_worker(app, pool=pool, perform_ping_check=False, shutdown_timeout=TIMEOUT):
            assert job.delay().get(TIMEOUT) == "done"
    # Celery's own threads have their own ways to end. The library's must be gone by now.
    threads = [each.name for each in threading.enumerate()]
    gc.collect()
    with Redis.from_url(app.conf.result_backend) as client:
        left = {
            "threads": threads,
            "workers": sum(issubclass(type(each), WorkController) for each in gc.get_objects()),
            "clients": len(client.client_list()) - 1,
            "files": psutil.Process().num_fds(),
        }
    print(json.dumps(left))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
