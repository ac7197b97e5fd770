"""Sees from outside the workers which messages a Redis broker loses.

Kombu pops a message from its queue, and writes it to ``unacked`` with a second request. If the
worker dies or is cut off between the two, the message is gone, with or without the library. The
proxy before the broker sees both requests, and knows a message by its delivery tag.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from harness import Proxy
from harness.ports import HOST

_TASK = re.compile(rb'"task": "([^"]+)", "id": "([^"]+)"')
_TAG = re.compile(rb'"delivery_tag": "([^"]+)"')
_ERROR = re.compile(rb"(?:^|\r\n)-([A-Z]+) ")
#: The array with which Redis answers ``EXEC``.
_ARRAY = re.compile(rb"(?:^|\r\n)\*\d")
#: Seconds to wait for the server's last reply on a connection whose client has gone.
_LAST_REPLY = 20


@dataclass
class Pop:
    """A message that Redis has sent to a worker, and that the worker has not written back."""

    task: str
    id: str
    node: str
    at: float
    #: When the connection that it was sent on ended.
    closed: float | None = None
    #: Whether the worker asked for its next message on that connection.
    fetched_on: bool = False
    #: The error with which Redis refused to write it to ``unacked``.
    refusal: str | None = None


#: What the proxies of one side have seen, by delivery tag.
Pops = dict[bytes, Pop]


class Tap:
    """Reads one connection."""

    def __init__(self, pops: Pops, node: str) -> None:
        self._pops, self._node = pops, node
        self.is_popping = False
        self._popped: Pop | None = None
        #: The tags of the messages that the last request writes to ``unacked``.
        self._writing: list[bytes] = []
        #: Whether that request is a transaction. Redis answers its ``MULTI`` at once, even while
        #: writes are paused for a failover, so only the reply to ``EXEC`` shows that it wrote.
        self._is_transaction = False

    @property
    def awaits_reply(self) -> bool:
        return bool(self.is_popping or self._writing)

    def request(self, data: bytes) -> None:
        if b"\r\nBRPOP\r\n" in data:
            self.is_popping = True
            if self._popped:
                self._popped.fetched_on, self._popped = True, None
        elif b"unacked" in data:
            self._writing = [tag for tag in list(self._pops) if tag in data]
            self._is_transaction = b"\r\nEXEC\r\n" in data

    def reply(self, data: bytes) -> None:
        if not self.awaits_reply:
            return
        error = (found := _ERROR.search(data)) and found[1].decode()
        if self._writing and self._is_transaction and not error and not _ARRAY.search(data):
            return
        if self.is_popping and (task := _TASK.search(data)) and (tag := _TAG.search(data)):
            pop = Pop(task[1].decode(), task[2].decode(), self._node, time.monotonic())
            self._popped = self._pops[tag[1]] = pop
        for tag in self._writing:
            if not error:
                self._pops.pop(tag, None)
            elif pop := self._pops.get(tag):
                pop.refusal = error
        self.is_popping, self._writing = False, []

    def close(self, at: float) -> None:
        if self._popped:
            self._popped.closed = at


class TappedProxy(Proxy):
    """``unblock`` ends the ``BRPOP`` of the client that Redis knows by the given address."""

    def __init__(
        self, port: int, new_tap: Callable[[], Tap], unblock: Callable[[str], None], **options: Any
    ) -> None:
        super().__init__(port, **options)
        self._new_tap, self._unblock = new_tap, unblock

    async def _connect(self) -> tuple[Any, Any]:
        server = _TappedServer(self._new_tap(), self._unblock)
        await asyncio.get_running_loop().create_connection(lambda: server, HOST, self.target_port)
        return server.replies, server


class _TappedServer(asyncio.Protocol):
    """The proxy's connection to the server, with as much of a ``StreamWriter`` as it uses.

    Redis can pop a message for a connection that is being closed, and then sends no reply. So this
    connection is closed only once Redis has answered.
    """

    def __init__(self, tap: Tap, unblock: Callable[[str], None]) -> None:
        self.replies = asyncio.StreamReader()
        self.transport = self
        self._tap, self._unblock = tap, unblock
        self._answered = asyncio.Event()
        self._closing: asyncio.Task | None = None

    def connection_made(self, transport: Any) -> None:
        self._socket = transport

    def data_received(self, data: bytes) -> None:
        self._tap.reply(data)
        if self._closing:
            self._answered.set()
        else:
            self.replies.feed_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._answered.set()
        self.close()

    def write(self, data: bytes) -> None:
        self._tap.request(data)
        self._socket.write(data)

    async def drain(self) -> None:
        pass

    def is_closing(self) -> bool:
        return self._closing is not None

    def close(self) -> None:
        if not self._closing:
            self.replies.feed_eof()
            self._closing = asyncio.create_task(self._close_once_answered(time.monotonic()))

    abort = close

    async def _close_once_answered(self, asked_at: float) -> None:
        if self._tap.is_popping and not self._answered.is_set():
            host, port = self._socket.get_extra_info("sockname")
            await asyncio.to_thread(self._unblock, f"{host}:{port}")
        if self._tap.awaits_reply:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._answered.wait(), _LAST_REPLY)
        self._tap.close(asked_at)
        self._socket.close()
