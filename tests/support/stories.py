"""For tests in which workers come and go: who ran what, and in which order."""

import signal
from typing import Any

from celery import current_task

from tests.support import TIMEOUT, journal, wait_until


def work(label: Any, gate: str | None = None) -> Any:
    """A whole body, recorded with the name of its worker. Its value is its label."""
    journal.work(label, gate=gate, worker=current_task.request.hostname)
    return label


def ran_on(label: Any) -> list[str]:
    """The worker of each run with this label."""
    return [run.details["worker"] for run in journal.runs(label)]


def numbers_run() -> list[int]:
    """The labels that are numbers, in the order in which their runs started."""
    return [run.label for run in journal.runs() if isinstance(run.label, int)]


def values(results: Any) -> list[Any]:
    return [result.get(TIMEOUT) for result in results]


def deliveries(setup: Any, result: Any) -> int:
    """How often a worker, or all of a test's workers, have received this call's message."""
    return setup.logs().count(f"[{result.id}] received")


def wait_for_delivery(setup: Any, *results: Any, count: int = 1) -> None:
    wait_until(
        lambda: all(deliveries(setup, result) >= count for result in results),
        f"{len(results)} message(s) to be received {count} time(s)",
    )


def begin_warm_shutdown(worker: Any) -> None:
    worker.signal(signal.SIGTERM)
    worker.wait_for_log("Warm shutdown")


def shut_down(worker: Any) -> None:
    worker.signal(signal.SIGTERM)
    assert worker.wait(TIMEOUT) == 0


def wait_until_empty(broker: Any, queue: str = "celery") -> None:
    """Until no message is left that could still start a run."""
    broker.wait_for(ready=0, unacknowledged=0, queue=queue)
