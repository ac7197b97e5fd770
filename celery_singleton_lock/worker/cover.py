"""The main process stands in for its prefork children.

A child in C code that holds the GIL cannot beat, and a killed one cannot release.
"""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial
from time import monotonic

from ..locking import heartbeat, lease
from ..locking.board import Board, Entry
from ..runtime import threads
from ..store import Store, Unavailable

_TICK = 0.1
#: Seconds after which a board that no child has taken is dropped. Its fork was for something else.
_UNCLAIMED_AFTER = 600


def _is_dead(pid: int) -> bool:
    """Also true of a child that is not yet reaped, as none is while the broker is down."""
    try:
        if hasattr(os, "waitid"):
            return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        os.kill(pid, 0)  # macOS, before Python 3.13
    except (ChildProcessError, ProcessLookupError):
        return True
    return False


class Cover:
    """Make it before the pool forks."""

    def __init__(self, store: Store) -> None:
        self._store, self._background, self._pid = store, store.apart(), os.getpid()
        #: Each with the time at which it was made.
        self._boards: dict[Board, float] = {}
        self._newest: Board | None = None
        #: By token, when each lease was first seen or last renewed from here.
        self._renewed_at: dict[str, float] = {}
        self._look_at = 0.0
        os.register_at_fork(before=self._prepare_board)
        threads.repeat(self._tend)

    def board_of_this_child(self) -> Board | None:
        return self._newest if os.getpid() != self._pid else None

    def entries_of(self, pid: int | None) -> list[Entry]:
        return [entry for board in list(self._boards) if board.pid == pid for entry in board.read()]

    def release_dead(self, store: Store | None = None) -> None:
        for board, made_at in list(self._boards.items()):
            is_gone = _is_dead(board.pid) if board.pid else monotonic() > made_at + _UNCLAIMED_AFTER
            if is_gone:
                for holder, message in board.read():
                    let_go = partial(Store.release, holder=holder)
                    if message:
                        let_go = partial(
                            Store.finish, holder=holder, message=message, outcome="died"
                        )
                    lease.release(store or self._store, let_go)
                self._boards.pop(board, None)

    def _prepare_board(self) -> None:
        if os.getpid() == self._pid:
            self._newest = Board()
            self._boards[self._newest] = monotonic()

    def _tend(self) -> float:
        store, now = self._background, monotonic()
        self.release_dead(store)
        holders = [holder for board in list(self._boards) for holder, _ in board.read()]
        seen = self._renewed_at = {h.token: self._renewed_at.get(h.token, now) for h in holders}
        due = [h for h in holders if now - seen[h.token] >= store.settings.beat_every(h.ttl)]
        with suppress(Unavailable):
            if holders and now >= self._look_at:
                self._look_at = now + heartbeat.LOOK_OUT_EVERY
                store.look_out()
            if due:
                # It restores nothing: only the child knows whether its body has ended.
                store.renew([(holder, None) for holder in due])
                seen |= {holder.token: now for holder in due}
        return _TICK
