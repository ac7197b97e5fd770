"""Gives a key a renewed lease, in place of its timeout, for as long as its job's body runs.

So a body that outlasts the timeout keeps its key, and a crash frees the key within a lease. When
the body ends, the key gets back what is left of its timeout. Only then do the task's hooks run, so
they find the key as the other library would have left it, and they alone decide whether it stays.
"""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

import redis
from kombu.utils.encoding import ensure_bytes

from ..runtime import threads

logger = logging.getLogger("celery_singleton_lock")

OUTAGES = (redis.ConnectionError, redis.TimeoutError)
#: Seconds between the background thread's checks for work, and between its tries in an outage.
LOOK_EVERY = 0.1
#: What PTTL gives for a key without a timeout.
_FOR_EVER = -1

#: It is a script so that a server which refuses scripts fails before the lease has begun.
_READ = "return {redis.call('GET', KEYS[1]), redis.call('PTTL', KEYS[1])}"
#: Makes the key last for at least ARGV[1] ms, and returns whether it exists. It never shortens the
#: key, so a renewal that arrives after the timeout was put back does not undo that.
_EXTEND = """
local left = redis.call('PTTL', KEYS[1])
if left >= 0 and left < tonumber(ARGV[1]) then redis.call('PEXPIRE', KEYS[1], ARGV[1]) end
return left ~= -2
"""
#: If the key has the value ARGV[1], it expires in ARGV[2] ms. With 0 it is deleted.
_EXPIRE = """
if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
"""
#: If the key has the value ARGV[1], it gets ARGV[2] ms, or no timeout for -1. A key that has more
#: than the lease (ARGV[3]) left is not on that lease, and stays as it is.
_RESTORE = """
local left = redis.call('PTTL', KEYS[1])
if redis.call('GET', KEYS[1]) == ARGV[1] and left >= 0 and left <= tonumber(ARGV[3]) then
  if ARGV[2] == '-1' then redis.call('PERSIST', KEYS[1])
  else redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
end
"""


def extend(client: Any, key: str, seconds: float) -> bool:
    """Makes the key last for at least this long. Returns False if there is no such key."""
    return bool(client.eval(_EXTEND, 1, key, _milliseconds(seconds)))


def _milliseconds(seconds: float) -> int:
    return _FOR_EVER if seconds == math.inf else max(math.ceil(seconds * 1000), 0)


class KeyLease:
    """The lease on one key, for one run of a body.

    It has one pending step at a time: to renew, to put the timeout back, or to delete. If Redis
    cannot be reached, the background thread tries that step again, and the body is not disturbed.
    """

    def __init__(self, client: Any, key: str, task_id: str, seconds: float) -> None:
        self._client, self._key, self._task_id, self._seconds = client, key, task_id, seconds
        self._lease_ms = _milliseconds(seconds)
        value, left = client.eval(_READ, 1, key)
        #: The caller chose the value. There is none if the key timed out in the queue, or if the
        #: message came by ``send_task``.
        self._value = task_id if value is None else value
        self._is_missing = value is None
        self._times_out_at = math.inf if left == _FOR_EVER else monotonic() + left / 1000
        self._renewed_at = self._due_at = monotonic()
        self._has_lapsed = False
        self._step: Callable[[], None] | None = None
        #: It keeps a renewal in the background thread from setting the key again after its release.
        self._mutex = threading.Lock()

    def start(self, *, shorten: bool) -> None:
        """Without ``shorten``, a key keeps its timeout while more than a lease of that is left."""
        self._begin(self._shorten if shorten and not self._is_missing else self._renew)

    def end(self) -> None:
        """Puts back what is left of the timeout. A second call does nothing."""
        if self._step in (self._shorten, self._renew):
            self._begin(self._restore)

    def stop(self) -> None:
        """Drops the pending step. A key that is still on its lease then lapses."""
        self._begin(None)

    def delete(self) -> None:
        """Deletes the key once Redis can be reached, unless a later call has set it by then."""
        self._begin(self._delete)

    def has_lost_key(self) -> bool:
        """Whether the lease has lapsed and a later call has set the key, which must then stay."""
        self._notice_lapse()
        if not self._has_lapsed:
            return False
        value = self._client.get(self._key)
        if value is None or ensure_bytes(value) == ensure_bytes(self._value):
            return False
        logger.warning(
            "The key of task %s lapsed while it ran, and a later call may have overlapped it. If "
            "this worker is often cut off from Redis for %g s, raise singleton_lock_ttl.",
            self._task_id,
            self._seconds,
        )
        return True

    def _begin(self, step: Callable[[], None] | None) -> None:
        with self._mutex:
            self._step, self._due_at = step, 0
            self._try_step()
        if self._step:
            _pending().add(self)
            _thread().ensure_running()

    def step_if_due(self) -> None:
        with self._mutex:
            self._try_step()
            if not self._step:
                _pending().discard(self)

    def _try_step(self) -> None:
        if self._step and monotonic() >= self._due_at:
            try:
                self._step()
            except redis.RedisError:  # Also a server that is full, or read-only in a failover.
                self._due_at = monotonic() + LOOK_EVERY

    def _shorten(self) -> None:
        self._client.eval(_EXPIRE, 1, self._key, self._value, self._lease_ms)
        self._step, self._due_at = self._renew, self._renewed_at + self._seconds / 3

    def _renew(self) -> None:
        """A key that is gone although its lease has not lapsed was deleted on purpose, as by
        ``release_lock()`` in the body, and is not set again."""
        sent_at = monotonic()
        exists = extend(self._client, self._key, self._seconds)
        if (self._notice_lapse() or self._is_missing) and not exists:
            self._client.set(self._key, self._value, nx=True, px=self._lease_ms)
        self._is_missing = False
        self._renewed_at, self._due_at = sent_at, sent_at + self._seconds / 3

    def _restore(self) -> None:
        left = _milliseconds(self._times_out_at - monotonic())
        self._client.eval(_RESTORE, 1, self._key, self._value, left, self._lease_ms)
        if self._notice_lapse() and left:
            self._client.set(self._key, self._value, nx=True, px=left if left > 0 else None)
        self._step = None

    def _delete(self) -> None:
        self._client.eval(_EXPIRE, 1, self._key, self._value, 0)
        self._step = None

    def _notice_lapse(self) -> bool:
        """Whether a whole lease has passed since this process last renewed it."""
        is_late = monotonic() - self._renewed_at >= self._seconds
        self._has_lapsed |= is_late
        return is_late


def _step_all() -> float:
    for lease in _pending().copy():
        threads.log_errors(lease.step_if_due)
    return LOOK_EVERY


def _run(until: Callable[[], bool]) -> None:
    # The client is the backend's own. Under gevent its sockets are green, so the thread must be.
    threads.repeat(_step_all, until, name="key-leases", may_be_green=True)


_pending = threads.per_process(set[KeyLease])
_thread = threads.per_process(lambda: threads.OnDemandThread(_run, lambda: bool(_pending())))
