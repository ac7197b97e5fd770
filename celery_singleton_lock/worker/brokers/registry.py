"""Which worker holds which message of a Redis broker, so that a dead one's can be given back.

Its keys lie beside kombu's, and are named after ``unacked_key``. A worker that holds nothing has
none. They do not expire, so no ``volatile-*`` policy evicts them; recovery deletes a dead worker's.

    unacked.holders         sorted set: holder -> its deadline, in ms of the server's clock
    unacked.held.<holder>   sorted set: entry -> the order of arrival

A holder is "<random id> <worker name>". An entry is a JSON list: the delivery tag, the key of the
message's queue, and how many bytes follow the message in its field of ``unacked``.
"""

from __future__ import annotations

import copy
import json
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib.resources import files
from itertools import count
from typing import Any, Literal

from kombu.utils.json import dumps
from redis import ConnectionError as RedisConnectionError
from redis import Redis, RedisError
from redis.exceptions import NoScriptError

from ...runtime import threads
from ...store.scripts import Script

#: Seconds for which a holder must be seen overdue. After an outage all are, until they reconnect.
_DOUBT = 2
#: Seconds between the looks of a worker that holds nothing and suspects nobody.
_IDLE = 10
#: Seconds between the background thread's turns. Most of them send nothing.
_TURN = 0.2
#: Seconds to wait for Redis. The thread must be back within ``_DOUBT`` of a silent outage's end.
_TIMEOUT, _THREAD_TIMEOUT = 5, 1.5
#: Messages in one script, which blocks Redis for some 10 µs each.
_BATCH = 5000

#: Where a message goes as it leaves ``unacked``.
Place = Literal["nowhere", "front", "back"]


@cache
def _script(name: str) -> Script:
    lua = files(__package__) / "lua"
    parts = ((lua / f"{part}.lua").read_text(encoding="utf-8") for part in ("_keys", name))
    return Script.of("\n".join(parts))


class _Server:
    """A client with the settings of kombu's channel, which it outlasts. Not for two threads."""

    def __init__(self, channel: Any, timeout: float) -> None:
        settings = copy.copy(channel)
        settings.socket_timeout = settings.socket_connect_timeout = timeout
        settings.health_check_interval = 0  # would add a PING to each look
        # Only kombu's pool knows how to reach the server: under Sentinel it looks for the master.
        self.client: Any = Redis(connection_pool=settings._get_pool())
        self.prefix: str = channel.global_keyprefix
        self.unacked = self.prefix + channel.unacked_key
        self.index = self.prefix + channel.unacked_index_key
        self.visibility = float(channel.visibility_timeout)
        self._loaded: set[str] = set()

    def held_by(self, holder: str) -> str:
        return f"{self.unacked}.held.{holder}"

    def run(self, name: str, holder: str, *args: Any, queues: Sequence[str] = ()) -> Any:
        keys = [self.unacked, self.index, f"{self.unacked}.holders", self.held_by(holder), *queues]
        source, sha = _script(name)
        try:
            if name in self._loaded:
                with suppress(NoScriptError, RedisConnectionError):  # It may have idled too long.
                    return self.client.evalsha(sha, len(keys), *keys, holder, *args)
            return self.client.eval(source, len(keys), *keys, holder, *args)
        finally:
            self._loaded.add(name)

    def remove(
        self, holder: str, entries: Sequence[str], place: Place = "nowhere", if_dead: bool = False
    ) -> int:
        """Returns how many went back to a queue. The first of ``entries`` ends up at the front."""
        batches = [entries[start : start + _BATCH] for start in range(0, len(entries), _BATCH)]
        moved = 0
        for batch in reversed(batches):
            queues = list({json.loads(entry)[1] for entry in batch})
            moved += self.run("remove", holder, place, int(if_dead), *batch[::-1], queues=queues)
        return moved


class Registry:
    """One worker's entries, kept alive by a real thread that also looks for dead workers.

    A write that fails is owed: the thread repeats it until it succeeds, and later ones queue up
    behind it. The callers of ``add``, ``remove`` and ``ring`` must take turns.
    """

    def __init__(self, name: str, lease: float, on_recovered: Callable[[str, int], None]) -> None:
        unique = uuid.uuid4().hex
        #: The name of a list that only this worker waits on.
        self.bell = f"singleton.bell.{unique}"
        self._holder, self._lease, self._on_recovered = f"{unique} {name}", lease, on_recovered
        self._entries: dict[str, str] = {}  # by tag
        self._arrivals = count()
        #: Entries that are acknowledged with the next delivery, or at the thread's next turn.
        self._acknowledged: deque[str] = deque()
        self._owed: deque[Callable[[_Server], object]] = deque()
        self._server: _Server
        self._thread_server: _Server
        self._started = self._closed = False
        # The rest is the thread's. Times are by time.monotonic().
        self._looked_at = self._refreshed_at = self._next_look = self._trust_from = 0.0
        #: When each overdue holder was first seen so, by its name and the deadline that it missed.
        self._suspects: dict[tuple[str, int], float] = {}

    def connect(self, channel: Any) -> None:
        """Call this for each connection, since kombu may have failed over to another server."""
        self._server = _Server(channel, _TIMEOUT)
        self._thread_server = _Server(channel, _THREAD_TIMEOUT)
        if not self._started:
            self._started = True
            threads.repeat(self._turn, until=lambda: self._closed)

    def close(self) -> None:
        """Whatever is still owed after a moment is left to the worker that finds this one dead."""
        self._owe_acknowledged()
        give_up = time.monotonic() + _DOUBT
        while self._owed and time.monotonic() < give_up:
            time.sleep(_TURN)
        self._closed = True
        if self._started and not self._owed:
            with suppress(RedisError):
                self._server.client.delete(self._server.prefix + self.bell)

    def add(self, payload: dict[str, Any], queue_key: str, only_if_missing: bool) -> None:
        """Writes what kombu writes at a delivery, and the entry, in the same one request."""
        properties = payload["properties"]
        tag, delivery = properties["delivery_tag"], properties["delivery_info"]
        route = [delivery["exchange"], delivery["routing_key"]]
        # Marked in advance, so that the script that gives it back need not parse it.
        marked = properties | {"delivery_info": delivery | {"redelivered": True}}
        field = dumps([payload | {"properties": marked}, *route])
        tail = len(dumps([0, *route])) - len("[0")
        entry = self._entries[tag] = json.dumps([tag, self._server.prefix + queue_key, tail])
        args = (
            self._lease * 1000,
            entry,
            next(self._arrivals),
            tag,
            time.time(),
            field,
            int(only_if_missing),
        )
        done = self._take_acknowledged()

        def write(server: _Server) -> None:
            server.run("add", self._holder, *args, *done)

        if not self._write_now(write):
            self._owed.append(write)

    def acknowledge(self, tags: Sequence[str]) -> None:
        """That saves a request for each job. If this worker dies first, the message comes back as
        a copy of one that is over."""
        self._acknowledged.extend(self._entries.pop(tag) for tag in tags)

    def _take_acknowledged(self) -> list[str]:
        taken: list[str] = []
        with suppress(IndexError):  # The other thread took the last.
            while self._acknowledged and len(taken) < _BATCH:
                taken.append(self._acknowledged.popleft())
        return taken

    def _owe_acknowledged(self) -> None:
        while done := self._take_acknowledged():
            self._owed.append(partial(_Server.remove, holder=self._holder, entries=done))

    def remove(self, tags: Sequence[str], place: Place, add_again: Callable[[], None]) -> None:
        """If this has to be owed, it calls ``add_again`` first: the server may come back empty."""
        entries = [self._entries[tag] for tag in tags]
        write = partial(_Server.remove, holder=self._holder, entries=entries, place=place)
        if not self._write_now(write):
            add_again()
            self._owed.append(write)
        for tag in tags:
            del self._entries[tag]

    def ring(self) -> bool:
        """Ends a BRPOP that waits on the bell. False if Redis cannot be reached."""
        key = self._server.prefix + self.bell
        try:
            self._server.client.pipeline().lpush(key, "{}").expire(key, _IDLE).execute()
        except RedisError:
            return False
        return True

    def _write_now(self, write: Callable[[_Server], object]) -> bool:
        if not self._owed:
            with suppress(RedisError):
                write(self._server)
                return True
        return False

    # In the thread

    def _turn(self) -> float:
        server, now = self._thread_server, time.monotonic()
        try:
            beat_due = self._entries and now >= self._looked_at + self._lease / 3
            if beat_due or now >= self._next_look:
                self._look(server)
            self._owe_acknowledged()
            while self._owed:
                self._owed[0](server)
                self._owed.popleft()
            if self._entries and now >= self._refreshed_at + server.visibility / 3:
                self._refresh(server)
                self._refreshed_at = now
        except RedisError:
            # The others may have been cut off as well. They get a whole lease to come back.
            self._trust_from = time.monotonic() + self._lease
            self._suspects = {}
        return _TURN

    def _look(self, server: _Server) -> None:
        """Says that this worker lives, recovers the dead, and plans the next look."""
        clock, *rows = server.run("look", self._holder, self._lease * 1000)
        now = self._looked_at = time.monotonic()
        # A worker that takes its first message right after this look is due a lease from now.
        looks = [now + min(_IDLE, self._lease + _TURN)]
        suspects = {}
        for name, deadline in zip(rows[::2], map(int, rows[1::2]), strict=True):
            if deadline > clock:
                looks.append(now + (deadline - clock) / 1000)
                continue
            suspect = name.decode(), deadline
            since = suspects[suspect] = self._suspects.get(suspect, now)
            if now < (dead_at := max(since + _DOUBT, self._trust_from)):
                looks.append(dead_at)
            else:
                self._recover(server, name.decode())
        self._suspects, self._next_look = suspects, min(looks)

    def _recover(self, server: _Server, holder: str) -> None:
        entries = [entry.decode() for entry in server.client.zrange(server.held_by(holder), 0, -1)]
        if not entries:  # Somebody else was first, or deleted the key.
            server.run("remove", holder, "nowhere", 1)
        elif moved := server.remove(holder, entries, "front", if_dead=True):
            threads.in_foreground(partial(self._on_recovered, holder.partition(" ")[2], moved))

    def _refresh(self, server: _Server) -> None:
        """Keeps kombu from restoring the messages once their visibility timeout is over."""
        tags = list(self._entries)
        for start in range(0, len(tags), _BATCH):
            scores = dict.fromkeys(tags[start : start + _BATCH], time.time())
            server.client.zadd(server.index, scores, xx=True)
