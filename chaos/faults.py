"""What goes wrong. Each fault undoes itself before it returns.

A fault of a worker or a link takes one side of the run, and is done to each. A fault of a server
takes the servers, which the sides share.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable

import psutil

from chaos import log
from chaos.scenario import SOFT_SHUTDOWN, STALL, TTL
from chaos.servers import Servers
from chaos.side import Side
from harness import wait_until

SideFault = Callable[[Side, str, float], None]


def strike(fault: SideFault, side: Side, node: str, seconds: float) -> None:
    is_of_worker = fault in _OF_WORKERS
    with side.handling[node] if is_of_worker else contextlib.nullcontext():
        began = time.monotonic()
        # A worker that has crashed cannot be struck. The checker is told of that crash.
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            fault(side, node, seconds)
        side.record("fault", kind=fault.__name__, node=node, at=began, end=time.monotonic())


def under_way(side: Side) -> list[dict]:
    """The starts of the recent bodies that have not ended, of singletons and of ordinary tasks."""
    recent = log.read(side.directory / log.HISTORY, last_bytes=8000)
    ended = {event["run"] for event in recent if event["event"] in ("end", "ordinary_end")}
    starts = (event for event in recent if event["event"] in ("start", "ordinary_start"))
    return [start for start in starts if start["run"] not in ended]


# Workers


def kill_child(side: Side, node: str, seconds: float) -> None:
    os.kill(_busy_child(side, node), signal.SIGKILL)


def freeze_child(side: Side, node: str, seconds: float) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(_busy_child(side, node), signal.SIGSTOP)
    time.sleep(seconds)
    side.workers[node].thaw()


def _busy_child(side: Side, node: str) -> int:
    """The child that was last seen in a body. With none, the youngest, which is of the pool."""
    children = sorted(side.workers[node].child_pids())
    if not children:
        raise ProcessLookupError
    busy = [start["pid"] for start in under_way(side) if start["pid"] in children]
    return (busy or children)[-1]


def kill_worker(side: Side, node: str, seconds: float) -> None:
    side.note_a_crash(node)
    side.kill_worker(node)
    side.start_worker(node)


def freeze_worker(side: Side, node: str, seconds: float) -> None:
    """For longer than a lease, so that a holder wakes up with a stale one."""
    side.workers[node].freeze()
    time.sleep(max(seconds, TTL * 1.25))
    side.workers[node].thaw()


def stall_main(side: Side, node: str, seconds: float) -> None:
    """The main process stands still, while its children work on."""
    side.workers[node].signal(signal.SIGSTOP)
    time.sleep(STALL)
    side.workers[node].thaw()


def stop_worker(side: Side, node: str, seconds: float) -> None:
    shut_down(side, node, seconds)
    side.start_worker(node)


def soft_shutdown(side: Side, node: str, seconds: float) -> None:
    """Celery's loop stands still for its timeout, and then cancels what runs."""
    _signal_then_kill(side, node, signal.SIGQUIT, SOFT_SHUTDOWN + 2 * TTL)
    side.start_worker(node)


def rolling_deploy(side: Side, node: str, seconds: float) -> None:
    """Each worker in turn. The next is stopped once the last one's successor is ready."""
    for worker in side.setup.workers:
        strike(stop_worker, side, worker, min(seconds, 2 * TTL))


def add_worker(side: Side, node: str, seconds: float) -> None:
    """As an autoscaler does: it takes a share of the work, and is shut down again."""
    side.start_worker(node)
    time.sleep(TTL + seconds)
    strike(shut_down, side, node, min(seconds, 2 * TTL))


def shut_down(side: Side, node: str, seconds: float) -> None:
    """As Kubernetes does: a warm shutdown, and a kill if that takes too long."""
    _signal_then_kill(side, node, signal.SIGTERM, seconds)


def _signal_then_kill(side: Side, node: str, number: int, grace: float) -> None:
    worker = side.workers[node]
    side.note_a_crash(node)
    worker.signal(number)
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: not worker.alive, timeout=grace, interval=0.1)
    side.kill_worker(node)


_OF_WORKERS = (
    *(kill_child, freeze_child, kill_worker, freeze_worker, stall_main),
    *(stop_worker, soft_shutdown, shut_down),
)

# The link to the locks, which is also the link to the broker if they share a Redis


def delay(side: Side, node: str, seconds: float) -> None:
    side.lock_links[node].delay(TTL / 10)
    time.sleep(seconds)
    side.lock_links[node].delay(0)


def cut(side: Side, node: str, seconds: float) -> None:
    side.lock_links[node].cut()


def refuse(side: Side, node: str, seconds: float) -> None:
    side.lock_links[node].refuse()
    time.sleep(seconds)
    side.lock_links[node].heal()


def silence(side: Side, node: str, seconds: float) -> None:
    """What was sent meanwhile arrives late, when its sender may have given up."""
    side.lock_links[node].blackhole()
    time.sleep(seconds)
    side.lock_links[node].heal()


def drop_replies(side: Side, node: str, seconds: float) -> None:
    """Every second reply to a script of the locks is lost, and its connection with it."""
    deadline = time.monotonic() + seconds

    def is_script(request: bytes) -> bool:
        return b"EVALSHA" in request and b"{singleton}" in request and time.monotonic() < deadline

    while (left := deadline - time.monotonic()) > 0:
        side.lock_links[node].drop_reply(is_script, side.servers.locks.master.port).wait(left)


# The link to the broker


def delay_broker(side: Side, node: str, seconds: float) -> None:
    side.broker_links[node].delay(TTL / 10)
    time.sleep(seconds)
    side.broker_links[node].delay(0)


def cut_broker(side: Side, node: str, seconds: float) -> None:
    side.broker_links[node].cut()


def refuse_broker(side: Side, node: str, seconds: float) -> None:
    side.broker_links[node].refuse()
    time.sleep(seconds)
    side.broker_links[node].heal()


def drop_broker_reply(side: Side, node: str, seconds: float) -> None:
    """A Redis broker notes a delivery or an acknowledgement, and the worker does not hear so."""
    deadline = time.monotonic() + seconds

    def is_of_unacked(request: bytes) -> bool:
        # The library's BRPOP names a key that begins with "unacked" too. To drop its reply would
        # lose a message on one side only.
        return b"unacked" in request and b"BRPOP" not in request and time.monotonic() < deadline

    link = side.broker_links[node]
    link.drop_reply(is_of_unacked, side.servers.broker.master.port).wait(seconds)


def silence_broker(side: Side, node: str, seconds: float) -> None:
    side.broker_links[node].blackhole()
    time.sleep(max(seconds, STALL))
    side.broker_links[node].heal()


# The Redis that has the locks, and perhaps the messages


def restart_redis(servers: Servers, seconds: float) -> None:
    servers.locks.restart(seconds / 4)


def flush_redis(servers: Servers, seconds: float) -> None:
    servers.flush_locks()


def freeze_redis(servers: Servers, seconds: float) -> None:
    servers.locks.master.freeze()
    time.sleep(seconds / 2)
    servers.locks.master.thaw()


def fill_redis(servers: Servers, seconds: float) -> None:
    with servers.locks.full():
        time.sleep(min(seconds, 2 * TTL))


def restore_snapshot(servers: Servers, seconds: float) -> None:
    servers.locks.restart_from_snapshot(age=seconds)


def fail_over_redis(servers: Servers, seconds: float) -> None:
    servers.locks.fail_over(lag=seconds / 2)


# The broker


def restart_broker(servers: Servers, seconds: float) -> None:
    servers.broker.restart(seconds / 4)


def fill_broker(servers: Servers, seconds: float) -> None:
    with servers.broker.full():
        time.sleep(min(seconds, 2 * TTL))


def fail_over_broker(servers: Servers, seconds: float) -> None:
    servers.broker.fail_over(lag=0)


def memory_alarm(servers: Servers, seconds: float) -> None:
    with servers.broker.memory_alarm():
        time.sleep(seconds)
