"""A TCP proxy that stands in for a bad network."""

import asyncio
import contextlib
import socket
import ssl
import threading
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field

from harness.ports import HOST, release_port, reserve_port


@dataclass
class _Drop:
    matches: Callable[[bytes], bool]
    skip: int
    hang: bool
    done: threading.Event = field(default_factory=threading.Event)


@dataclass(eq=False)
class _Link:
    """One client's connection, and ours to the server on its behalf."""

    ends: list[asyncio.StreamWriter]
    drop: _Drop | None = None

    def cut(self) -> None:
        for end in self.ends:
            end.transport.abort()


class Proxy:
    """Forwards a loopback port of its own to ``target_port``, from a thread of this process.

    With ``tls``, clients speak TLS to the proxy, and the proxy speaks plainly to the server.
    """

    def __init__(
        self, target_port: int, *, latency: float = 0, tls: ssl.SSLContext | None = None
    ) -> None:
        self.target_port = target_port
        self.host = HOST
        self.port = reserve_port()
        self.url = f"redis://{HOST}:{self.port}/0"
        #: Seconds added to each round trip. It can be changed at any time.
        self.latency = latency
        #: Writes received from clients: one per round trip, unless a request is very large.
        self.requests = 0
        self._tls = tls
        self._links: set[_Link] = set()
        self._drops: list[_Drop] = []
        self._listener: asyncio.Server | None = None
        self._passing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def start(self):
        self._thread.start()
        self.heal()
        return self

    def close(self) -> None:
        self._run(self._shut_down())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        release_port(self.port)

    def cut(self) -> None:
        """Break every open connection. New ones are accepted."""
        self._run(self._cut())

    def refuse(self) -> None:
        """Break every connection and refuse new ones, until ``heal()``."""
        self._run(self._refuse())

    def blackhole(self) -> None:
        """Let nothing through, and say nothing, until ``heal()``.

        As on a real network, what was sent meanwhile then arrives late. ``cut()`` loses it.
        """
        self._run(self._blackhole())

    def heal(self) -> None:
        """End ``refuse()`` and ``blackhole()``."""
        self._run(self._heal())

    def drop_reply(
        self, to: bytes | Callable[[bytes], bool], *, skip: int = 0, hang: bool = False
    ) -> threading.Event:
        """Deliver the next request that contains (or satisfies) ``to``, and lose its reply.

        The first ``skip`` such requests pass. The connection then breaks, or with ``hang`` goes
        silent. The event is set once the reply has been lost.
        """
        drop = _Drop(to if callable(to) else lambda request: to in request, skip, hang)
        self._drops.append(drop)
        return drop.done

    def _run(self, step: Coroutine[None, None, None]) -> None:
        asyncio.run_coroutine_threadsafe(step, self._loop).result(timeout=30)

    async def _cut(self) -> None:
        for link in self._links:
            link.cut()

    async def _refuse(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None
        await self._cut()

    async def _blackhole(self) -> None:
        self._passing.clear()

    async def _heal(self) -> None:
        self._passing.set()
        if not self._listener:
            self._listener = await asyncio.start_server(
                self._serve, HOST, self.port, backlog=socket.SOMAXCONN, ssl=self._tls
            )

    async def _shut_down(self) -> None:
        await self._refuse()
        self._passing.set()
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            await self._cut()
            await asyncio.wait(others, timeout=0.05)

    async def _serve(self, requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        link = _Link([client])
        self._links.add(link)
        try:
            with contextlib.suppress(OSError):
                if not self._listener:  # accepted just before refuse()
                    return
                replies, server = await self._connect()
                link.ends.append(server)
                await asyncio.gather(
                    self._forward_requests(link, requests, server),
                    self._forward_replies(link, replies, client),
                )
        finally:
            link.cut()
            self._links.discard(link)

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        return await asyncio.open_connection(HOST, self.target_port)

    async def _forward_requests(
        self, link: _Link, source: asyncio.StreamReader, server: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(server), contextlib.suppress(OSError):
            while request := await self._read(source, server):
                self.requests += 1
                link.drop = link.drop or self._drop_for(request)
                server.write(request)
                await server.drain()

    async def _forward_replies(
        self, link: _Link, source: asyncio.StreamReader, client: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(client), contextlib.suppress(OSError):
            while reply := await self._read(source, client):
                if link.drop:
                    link.drop.done.set()
                    if not link.drop.hang:
                        link.cut()
                    continue
                if self.latency:
                    await asyncio.sleep(self.latency)
                client.write(reply)
                await client.drain()

    async def _read(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> bytes:
        data = await source.read(1 << 20)
        await self._passing.wait()
        return b"" if sink.is_closing() else data

    def _drop_for(self, request: bytes) -> _Drop | None:
        for drop in self._drops:
            if drop.matches(request):
                drop.skip -= 1
                if drop.skip < 0:
                    self._drops.remove(drop)
                    return drop
        return None
