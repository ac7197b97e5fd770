"""Runs the line's work where Celery's consumer handles messages: wake-ups, a regular tick, and the
calls that other threads leave for it.

That place is Celery's event loop, which Celery calls the hub. The loop reads wake-ups from the
subscription's socket itself, so a hand-off does not wait for a switch between threads. Under gevent
and eventlet there is no hub: a greenlet reads the socket, and Celery's timer makes the calls.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from ...runtime import threads
from ...store import Wakeups

#: Seconds between calls of ``on_tick``.
_TICK = 0.2

#: Tokens, each with the record at which it was woken.
Woken = list[tuple[str, str]]


class Loop:
    """Calls the line's functions on Celery's loop: for wake-ups, for ticks, and for other threads.
    It is not a loop of its own. Each connection to the broker has one. If a function that it calls
    raises, the error is logged and the worker goes on."""

    def __init__(self, consumer: Any, wakeups: Wakeups) -> None:
        self._hub, self._timer, self.wakeups = consumer.hub, consumer.timer, wakeups
        self._loop_thread = threading.get_ident()
        self._calls = threads.CallQueue()
        #: The subscription's socket that is registered with the hub, and the duplicate of its
        #: descriptor that the hub polls.
        self._socket: Any = None
        self._descriptor = -1
        self.closed = False

    def start(self, on_wake: Callable[[Woken], None], on_tick: Callable[[], None]) -> None:
        """Begins to call ``on_wake`` with wake-ups as they arrive, and ``on_tick`` regularly. With
        a hub, the first tick runs inside this call. Without one, a greenlet reads the
        subscription."""
        self._on_wake, self._on_tick = on_wake, on_tick
        if self._hub:
            self._pipe = _SelfPipe()
            self._hub.add_reader(self._pipe.descriptor, self._pipe.read_all)
            self._tick()
        else:
            threads.repeat(
                self._read_in_greenlet,
                lambda: self.closed,
                name="wakeups",
                then=self.wakeups.close,
                may_be_green=True,
            )

    def close(self) -> None:
        """Ends the ticks and the subscription, and makes the calls that ``soon`` has queued. Those
        of ``after`` are never made."""
        self.closed = True
        if self._hub:
            self._hub.remove(self._pipe.descriptor)
            self._register_socket(None)
            self.wakeups.close()
        self._calls.run_all()

    def soon(self, call: Callable[[], object]) -> None:
        """Makes the call on the loop's next turn, and so never in the middle of the caller's own
        work. Any thread may use this. After ``close`` there is no next turn, so it calls now."""
        self._calls.add(call)
        if self.closed:
            self._calls.run_all()
        elif not self._hub:
            self._timer.call_after(0, self._calls.run_all)
        else:
            self._hub.call_soon(self._calls.run_all)
            self._interrupt_poll()

    def _interrupt_poll(self) -> None:
        """Ends the hub's wait for its sockets, so that it sees at once what another thread has
        queued for it. It does nothing in the loop's own thread, which is not waiting."""
        if self._hub and threading.get_ident() != self._loop_thread:
            self._pipe.notify()

    def after(self, seconds: float, step: Callable[[], object]) -> None:
        """Calls ``step`` from Celery's timer, unless this loop has been closed by then. Unlike
        ``soon``, it does not end the hub's wait, so from another thread the call may come late."""
        self._timer.call_after(seconds, lambda: self.closed or threads.log_errors(step))

    def _tick(self) -> None:
        """Used only with a hub. It sets the next tick's timer first, so that an error in this one
        does not end the ticks."""
        self.after(_TICK, self._tick)
        self._read_wakeups()  # This also notices a new socket, which the hub does not poll yet.
        self._on_tick()

    def _read_wakeups(self) -> None:
        """Passes on the wake-ups that have arrived, without waiting for any. The hub calls this
        when the socket is readable, and so does each tick. It never connects: ``LoopStore``'s
        thread replaces a lost subscription, and this registers the new socket."""
        woken = threads.log_errors(partial(self.wakeups.receive, 0))
        self._register_socket(self.wakeups.socket)
        if woken:
            threads.log_errors(partial(self._on_wake, woken))

    def _register_socket(self, socket: Any) -> None:
        """Has the hub poll this socket in place of the last one. None means no socket."""
        if socket is not self._socket:
            if self._socket:
                self._hub.remove(self._descriptor)
                os.close(self._descriptor)
            if socket:
                # The hub gets a duplicate, because redis-py may close the original at any time. If
                # a forked child still had that socket open, epoll would go on reporting it, and a
                # closed descriptor cannot be unregistered.
                self._descriptor = os.dup(socket.fileno())
                self._hub.add_reader(self._descriptor, self._read_wakeups)
            self._socket = socket

    def _read_in_greenlet(self) -> float:
        """Passes wake-ups and ticks to Celery's timer. It is safe to start jobs from there, since
        that is where Celery starts a job whose countdown is over."""
        if woken := threads.log_errors(partial(self.wakeups.receive, _TICK)):
            self.after(0, partial(self._on_wake, woken))
        self.after(0, self._on_tick)
        return 0


class _SelfPipe:
    """A pipe that the hub polls, so that another thread can end its wait by writing a byte.

    It is closed only when it is garbage. A thread may still be in ``notify`` as the loop closes,
    and must not write to a descriptor whose number has gone to another file.
    """

    def __init__(self) -> None:
        self.descriptor, writing = os.pipe()
        os.set_blocking(self.descriptor, False)
        os.set_blocking(writing, False)
        self._reader, self._writer = (
            os.fdopen(self.descriptor, "rb", 0),
            os.fdopen(writing, "wb", 0),
        )

    def notify(self) -> None:
        self._writer.write(b".")

    def read_all(self) -> None:
        """Empties the pipe, so that the hub can wait again. The bytes mean nothing, and the queued
        calls are made by the hub's ``call_soon``."""
        self._reader.read()

    def __del__(self) -> None:
        self._reader.close()
        self._writer.close()
