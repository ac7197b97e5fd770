"""Kills a worker in mid-job, and tells what follows: ``python -m examples.crash [LEASE]``."""

import contextlib
import os
import sys
import time

from celery import Celery

from celery_singleton_lock import SingletonTask
from examples.own_redis import own_redis
from harness import Journal, Worker, wait_until

app = Celery(broker=os.environ.get("REDIS_URL"), backend=os.environ.get("REDIS_URL"))
app.conf.singleton_lock_ttl = os.environ.get("LEASE")
journal = Journal()


@app.task(name="export", base=SingletonTask, bind=True)
def export(self, seconds):
    worker = self.request.hostname.partition("@")[0]
    journal.work(gate="killed", seconds=seconds, worker=worker)  # No run ends before the kill.
    return "exported"


def main(lease: float) -> None:
    os.environ["LEASE"] = app.conf.singleton_lock_ttl = str(lease)
    seconds = lease / 6
    with own_redis(app), contextlib.ExitStack() as stack:
        workers = {}
        for _ in range(2):
            worker = stack.enter_context(Worker("examples.crash", concurrency=1))
            workers[worker.name] = worker

        first = export.delay(seconds)
        [run] = journal.wait_started()

        def tell(what: str) -> None:
            print(f"{time.monotonic() - run.start:4.0f} s  {what}", flush=True)

        doomed = workers.pop(run.details["worker"])
        [survivor] = workers.values()
        tell(f"{doomed.name} starts the job, which takes {seconds:g} s")
        time.sleep(seconds / 5)
        second = export.delay(seconds)
        tell(f"a second call {'joins it' if second.joined else 'follows it'}")
        time.sleep(seconds / 5)
        doomed.stop()
        journal.open("killed")
        tell(f"{doomed.name} is killed with SIGKILL")

        state = "running"
        while len(journal.runs()) < 2:
            now = export.lock_status(seconds).state
            if now == "lost" != state:
                tell('its lease has run out: the lock is free, and the job\'s state is "lost"')
            state = now
            if time.monotonic() > run.start + 2 * lease + 30:
                sys.exit(f"The job did not run again:\n{survivor.logs()}")
            time.sleep(0.05)
        again = journal.runs()[1]
        fence = "higher" if again.fence > run.fence else "lower"
        tell(f"{again.details['worker']} starts the job again, with a {fence} fence")
        wait_until(lambda: doomed.hostname in survivor.logs(), "a warning about the dead worker")
        tell(f"the callers get {first.get(30)!r} and {second.get(30)!r}")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 30)
