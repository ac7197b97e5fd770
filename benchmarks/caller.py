"""The process that makes a rig's calls. It takes its orders over a socket."""

import time
from multiprocessing.connection import Listener

from benchmarks import app


def send(task: str, calls: list[tuple]) -> tuple[float, float]:
    """When the first call began, and when the last returned."""
    delay, refusals = getattr(app, task).delay, app.setup.refusals
    started = time.monotonic()
    for args in calls:
        try:  # noqa: SIM105 - suppress() would add its own cost to each call
            delay(*args)
        except refusals:
            pass
    return started, time.monotonic()


def take_locks(count: int) -> None:
    """Leaves this many locks held for an hour, as other machines' jobs would."""
    from celery_singleton_lock.config import locks
    from celery_singleton_lock.store import Holder, store_of

    store = store_of(app.app)
    for number in range(count):
        store.acquire(Holder(f"{number:032}", locks.named((f"other:{number}",)), 3600))


if __name__ == "__main__":
    with Listener(str(app.DIRECTORY / "orders")) as listener:
        print("ready", flush=True)
        orders = listener.accept()
        while True:
            name, *arguments = orders.recv()
            orders.send({"send": send, "take_locks": take_locks}[name](*arguments))
