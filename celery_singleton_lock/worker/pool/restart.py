"""Under ``"restart"``, a thread tells running bodies that a newer call has come."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ...errors import JobReplaced
from ...locking import heartbeat
from ...locking.heartbeat import OwnStores
from ...locking.lease import Grant
from ...runtime import threads
from ...store import Message, Unavailable

#: Seconds between looks. One request serves all of a process's jobs on one Redis.
_EVERY = 0.4


def can_restart(message: object) -> bool:
    """A step of a workflow is never replaced, and so never stopped."""
    return isinstance(message, Message) and bool(
        message.policy.restarts and message.rank and not message.is_step
    )


def watch() -> None:
    """Call it once the job has its lease."""
    _thread().ensure_running()


def _restartable() -> list[Grant]:
    return [each for each in heartbeat.leases() if can_restart(each.note) and not each.stopped_by]


def _run(until: Callable[[], bool]) -> None:
    own = OwnStores()
    threads.repeat(partial(_look, own), until, name="restart", then=own.close)


def _look(own: OwnStores) -> float:
    running = _restartable()
    for store in {lease.store for lease in running}:
        leases = [lease for lease in running if lease.store is store]
        with suppress(Unavailable):
            for index in own.of(store).outranked([lease.note for lease in leases]):
                leases[index].stop(JobReplaced("a newer call of this job has come"))
    return _EVERY


_thread = threads.per_process(lambda: threads.OnDemandThread(_run, lambda: bool(_restartable())))
