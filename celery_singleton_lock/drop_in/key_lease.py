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
from functools import partial
from time import monotonic
from typing import Any

import redis
from kombu.utils.encoding import ensure_bytes

from ..runtime import report, threads
from .backup_renewal import renew_overdue
from .key_scripts import EXPIRE, EXTEND, FOR_EVER, READ, RESTORE, is_of_another_call, milliseconds

OUTAGES = (redis.ConnectionError, redis.TimeoutError)
#: Seconds between the background thread's checks for work, and between its tries in an outage.
LOOK_EVERY = 0.1


class KeyLease:
    """The lease on one key, for one run of a body.

    It has one pending step at a time: to renew, to put the timeout back, or to delete. If Redis
    cannot be reached, the background thread tries that step again, and the body is not disturbed.
    """

    def __init__(self, client: Any, key: str, task_id: str, seconds: float) -> None:
        self.client, self._key, self._task_id, self.seconds = client, key, task_id, seconds
        self._lease_ms = milliseconds(seconds)
        value, left = client.eval(READ, 1, key)
        #: The caller chose the value. There is none if the key timed out in the queue, or if the
        #: message came by ``send_task``.
        self._value = task_id if value is None else value
        self._is_missing = value is None
        #: If true, do not start the lease: a crash of this worker would free the other job's key.
        self.is_for_another_calls_key = is_of_another_call(value, task_id)
        self._times_out_at = math.inf if left == FOR_EVER else monotonic() + left / 1000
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
            self._begin(self._set_and_restore)

    def stop(self) -> None:
        """Drops the pending step. A key that is still on its lease then lapses."""
        self._begin(None)

    def delete(self) -> None:
        """Deletes the key once Redis can be reached, unless a later call has set it by then."""
        self._begin(self._delete)

    def has_lost_key(self) -> bool:
        """Whether a later call has set the key, which must then stay. It can have done so after the
        lease lapsed, or after ``end`` deleted a key whose timeout had passed."""
        self._notice_lapse()
        if not self._has_lapsed and monotonic() < self._times_out_at:
            return False
        value = self.client.get(self._key)
        if value is None or ensure_bytes(value) == ensure_bytes(self._value):
            return False
        if self._has_lapsed:
            report.log(
                logging.WARNING,
                "drop_in_key",
                "The key of task %s lapsed while it ran, and a later call may have overlapped it. "
                "If this worker is often cut off from Redis for %g s, raise singleton_lock_ttl.",
                self._task_id,
                self.seconds,
            )
        return True

    def _begin(self, step: Callable[[], None] | None) -> None:
        with self._mutex:
            self._step, self._due_at = step, 0
            self._try_step()
        if self._step:
            _pending().add(self)
            for thread in _threads():
                thread.ensure_running()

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
        self.client.eval(EXPIRE, 1, self._key, self._value, self._lease_ms)
        self._step, self._due_at = self._renew, self._renewed_at + self.seconds / 3

    def _renew(self) -> None:
        """A key that is gone although its lease has not lapsed was deleted on purpose, as by
        ``release_lock()`` in the body, and is not set again."""
        sent_at = monotonic()
        is_held = self.client.eval(*self.renewal())
        if (self._notice_lapse() or self._is_missing) and not is_held:
            # While a later call has the key, each renewal tries again.
            is_set = self.client.set(self._key, self._value, nx=True, px=self._lease_ms)
            self._is_missing = not is_set
        else:
            self._is_missing = False
        self._renewed_at = max(self._renewed_at, sent_at)
        self._due_at = sent_at + self.seconds / 3

    def renewal(self) -> tuple[Any, ...]:
        """The arguments of the EVAL that renews. It needs no mutex, as it never sets the key."""
        return EXTEND, 1, self._key, self._value, self._lease_ms

    def is_overdue(self) -> bool:
        """Whether half of the lease has passed, although a renewal is due after a third."""
        return self._step == self._renew and monotonic() - self._renewed_at > self.seconds / 2

    def note_renewal(self, sent_at: float, is_held: bool) -> None:
        """Records a renewal by ``renew_overdue``. A key that has lapsed is left to ``_renew``."""
        if is_held or not self._notice_lapse():
            self._renewed_at = sent_at

    def _set_and_restore(self) -> None:
        """Sets a key that has lapsed again. That is tried only once: later, the job's retry may
        have run and deleted the key, and nobody would delete it a second time."""
        self._step = self._restore
        left = milliseconds(self._times_out_at - monotonic())
        if self._notice_lapse() and left:
            self.client.set(self._key, self._value, nx=True, px=left if left > 0 else None)
        self._restore()

    def _restore(self) -> None:
        left = milliseconds(self._times_out_at - monotonic())
        self.client.eval(RESTORE, 1, self._key, self._value, left, self._lease_ms)
        self._step = None

    def _delete(self) -> None:
        self.client.eval(EXPIRE, 1, self._key, self._value, 0)
        self._step = None

    def _notice_lapse(self) -> bool:
        """Whether a whole lease has passed since this process last renewed it."""
        is_late = monotonic() - self._renewed_at >= self.seconds
        self._has_lapsed |= is_late
        return is_late


def _step_all() -> float:
    for lease in _pending().copy():
        threads.log_errors(lease.step_if_due)
    return LOOK_EVERY


def _renew_overdue() -> float:
    renew_overdue(_pending().copy())
    return LOOK_EVERY


def _thread(step: Callable[[], float], name: str, may_be_green: bool) -> threads.OnDemandThread:
    run = partial(threads.repeat, step, name=name, may_be_green=may_be_green)
    return threads.OnDemandThread(run, lambda: bool(_pending()))


_pending = threads.per_process(set[KeyLease])
_threads = threads.per_process(
    lambda: [
        # This one uses the backend's client. Under gevent its sockets are green, so it must be too.
        _thread(_step_all, "key-leases", may_be_green=True),
        _thread(_renew_overdue, "key-leases-backup", may_be_green=False),
    ]
)
