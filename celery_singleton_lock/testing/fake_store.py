"""A store that runs the real scripts in fakeredis, on a clock that a test can stop and move."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cache
from typing import Any

import fakeredis

from ..config.settings import DEFAULT_TTL, Settings
from ..store import Holder, Store, admin, encoding, keys, lua_source

#: The epoch of a server that was first used long ago, and so has no grace period. "sweep" makes the
#: scripts set no TTLs, which fakeredis would expire by the real clock.
_OLD_EPOCH = "1 fresh sweep "


@cache
def _on_our_clock(script: str) -> str:
    """The script's text, changed to take the time from its arguments."""
    return lua_source.text_of(script).replace("redis.call('TIME')", "{ARGV[3], ARGV[4]}")


class _Connection(fakeredis.FakeRedisConnection):
    def send_command(self, *words: Any, **how: Any) -> None:
        """Connects first. Otherwise redis-py connects by a route after which fakeredis never
        reports a wake-up as readable.
        """
        self.connect()
        super().send_command(*words, **how)  # type: ignore[no-untyped-call]


class FakeStore(Store):
    #: Where the clock stands, in microseconds. None while it runs by itself.
    stopped_at: int | None = None

    def __init__(self) -> None:
        self._client = fakeredis.FakeRedis(
            server=fakeredis.FakeServer(), connection_class=_Connection
        )
        options = {"connection_pool": self._client.connection_pool}
        super().__init__(Settings("redis://fakeredis", "", options, "{test}:1:", DEFAULT_TTL))
        self._client.hset(self.server.key(keys.EPOCH), "id", _OLD_EPOCH)
        self.pool.read_epoch()
        #: The holders that ``running()`` and ``held()`` have made up.
        self.pretended: list[Holder] = []
        #: For each pause that was asked for: when it ends, in microseconds, and its record.
        self.pause_ends: list[tuple[int, str]] = []

    def run(
        self,
        script: str,
        names: Sequence[str],
        fields: dict[str, Any],
        *,
        wait: bool = True,
        **encoded: str,
    ) -> Any:
        now = self.stopped_at or time.time_ns() // 1000
        if script == "pause" and "lasts" in fields:
            self.pause_ends.append((now + fields["lasts"] * 1000, names[0]))
        clock = divmod(now, 10**6)
        used = [self.server.key(name) for name in (keys.EPOCH, *names)]
        arguments = (self.server.epoch, encoding.arguments(fields, **encoded), *clock)
        reply: Any = self._client.eval(_on_our_clock(script), len(used), *used, *arguments)
        return reply and encoding.decode(reply)

    def for_background(self) -> Store:
        return self

    def check_epoch(self) -> None:
        """Does nothing, because this server never loses its data."""

    def usual_wait(self, holder: Holder) -> float:
        """How long ``hold()`` or a direct call waits by default. It is 0 where waiting cannot help:
        behind a pretended holder, behind a pause that outlasts the wait, or for a rate or any pause
        while the clock is stopped.
        """
        if self.stopped_at and any(spec.rate and spec.lock for spec in holder.permit_specs):
            return 0
        wait = super().usual_wait(holder)
        pausable = [*holder.records, *([keys.whole_task(holder.task)] if holder.task else ())]
        for pause in admin.look(self, pausable).pauses if self.pause_ends else ():
            if self.stopped_at or pause.lease_left is None or pause.lease_left > wait:
                return 0
        taken = {record for other in self.pretended for record in other.records}
        return 0 if taken.intersection(holder.records) else wait
