"""The network between one process and one service."""

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from harness import Proxy


class Link:
    """Proxies that fail together: one for each of the service's servers. Clients dial the first."""

    def __init__(self, proxies: Sequence[Proxy]) -> None:
        self.proxies = proxies
        self.port = proxies[0].port

    def __enter__(self) -> "Link":
        self._each(Proxy.start)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._each(Proxy.close)

    def cut(self) -> None:
        self._each(Proxy.cut)

    def refuse(self) -> None:
        self._each(Proxy.refuse)

    def blackhole(self) -> None:
        self._each(Proxy.blackhole)

    def heal(self) -> None:
        self._each(Proxy.heal)

    def delay(self, seconds: float) -> None:
        for proxy in self.proxies:
            proxy.latency = seconds

    def drop_reply(self, to: Callable[[bytes], bool], port: int) -> threading.Event:
        """Loses the reply to the second such request to the server on that port."""
        (proxy,) = (proxy for proxy in self.proxies if proxy.target_port == port)
        return proxy.drop_reply(to, skip=1)

    def _each(self, action: Callable[[Proxy], object]) -> None:
        for proxy in self.proxies:
            action(proxy)


class SentinelProxy(Proxy):
    """Gives the client the ports of its own proxies, where Sentinel names those of the servers."""

    def __init__(self, target_port: int, ports: Mapping[int, int]) -> None:
        super().__init__(target_port)
        self._ports = ports

    async def _read(self, source: asyncio.StreamReader, sink: Any) -> bytes:
        data = await super()._read(source, sink)
        for server, proxy in self._ports.items():  # All the harness's ports have five digits.
            data = data.replace(b"\r\n%d\r\n" % server, b"\r\n%d\r\n" % proxy)
        return data
