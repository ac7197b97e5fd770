"""Starts a Redis and two workers, and plays the scenes."""

import contextlib
import logging
import os
import sys
import time

from examples.demo import scenes, tasks
from harness import Beat, Journal, RedisServer, Worker

APP = "examples.demo.tasks"


def heading(text: str) -> None:
    print(f"\n{text}\n", flush=True)


def main() -> None:
    began = time.monotonic()
    # A job that outlives its lease on purpose would be reported as possibly hung.
    logging.getLogger("celery_singleton_lock").setLevel(logging.ERROR)
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(RedisServer())
        # The environment is read by the workers, and Celery prefers it to any setting.
        for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND"):
            os.environ.pop(f"CELERY_{name}", None)
        os.environ.update({"REDIS_URL": redis.url, Journal.VARIABLE: str(redis.directory)})
        tasks.app.conf.update(broker_url=redis.url, result_backend=redis.url)

        workers = [Worker(APP, concurrency=3, args=["--prefetch-multiplier=1"]) for _ in range(2)]
        for worker in workers:
            stack.callback(worker.start(wait=False).close)
        for worker in workers:
            worker.wait_ready()
        print(f"Redis is on port {redis.port}. Two Celery workers have three slots each.")

        heading("1. A burst of calls to sync(42), as a plain task:  @app.task")
        scenes.burst(tasks.plain_sync)
        heading("2. The same burst, with one change:  @app.task(base=SingletonTask)")
        scenes.burst(tasks.sync)
        heading(f"3. A job that outlives its {tasks.LEASE:g} s lease, which a heartbeat renews")
        scenes.long_job()
        heading(f"4. celery beat every {tasks.BEAT_PERIOD:g} s, for a {tasks.BEAT_BODY:g} s job")
        scenes.slow_beat(Beat(APP))
    print(f"\nDone in {time.monotonic() - began:.0f} s. Redis and the workers have stopped.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
