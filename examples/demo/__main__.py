"""Starts a Redis and two workers, and plays the scenes."""

import contextlib
import logging
import sys
import time

from celery_singleton_lock import hold
from examples.demo import scenes, tasks
from examples.own_redis import own_redis
from harness import Beat, Worker

APP = "examples.demo.tasks"


def heading(text: str) -> None:
    print(f"\n{text}\n", flush=True)


def main() -> None:
    began = time.monotonic()
    # A job that outlives its lease on purpose would be reported as possibly hung.
    logging.getLogger("celery_singleton_lock").setLevel(logging.ERROR)
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(own_redis(tasks.app))
        workers = [Worker(APP, concurrency=3, args=["--prefetch-multiplier=1"]) for _ in range(2)]
        for worker in workers:
            stack.callback(worker.start(wait=False).close)
        # An empty Redis grants no lock for its first seconds. That passes while the workers start,
        # so that no scene shows it as a job that is slow to start.
        with hold("warm-up", app=tasks.app):
            pass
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
