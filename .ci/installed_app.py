"""Runs one job on a real worker, with the package as installed in this environment."""

import os
import sys
from pathlib import Path

from celery import Celery

import celery_singleton_lock
from celery_singleton_lock import SingletonTask
from harness import RedisServer, Worker

app = Celery(broker=os.environ.get("REDIS_URL"), backend=os.environ.get("REDIS_URL"))


@app.task(base=SingletonTask, name="double")
def double(number):
    return 2 * number


def main() -> None:
    package = Path(celery_singleton_lock.__file__).resolve().parent
    assert package.is_relative_to(Path(sys.prefix).resolve()), f"imported from {package}"
    assert (package / "py.typed").exists(), "py.typed was not installed"

    with RedisServer() as redis:
        app.conf.update(broker_url=redis.url, result_backend=redis.url)
        first, second = double.delay(21), double.delay(21)
        assert second.id == first.id, "the duplicate was not merged"
        with Worker("installed_app", env={"REDIS_URL": redis.url}, cwd=Path.cwd()):
            assert first.get(timeout=30) == second.get(timeout=30) == 42
        del first, second  # they unsubscribe, which needs the server
    print(f"Ran a job with {package}")


if __name__ == "__main__":
    main()
