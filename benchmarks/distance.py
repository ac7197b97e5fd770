"""Makes a loopback server seem further away: ``python -m benchmarks.distance PORT TARGET SECONDS``.

Each reply is late by the same time from its own arrival, as on a wire. The harness's proxy delays
one reply after another, which would charge a client for those that it does not wait for.
"""

import contextlib
import select
import socket
import sys
import time
from collections import deque

from harness.ports import HOST


def relay(listener: socket.socket, target: int, delay: float) -> None:
    other_end: dict[socket.socket, socket.socket] = {}
    servers: set[socket.socket] = set()
    replies: deque[tuple[float, socket.socket, bytes]] = deque()
    while True:
        timeout = max(replies[0][0] - time.monotonic(), 0) if replies else None
        # select() keeps microseconds, where poll() and epoll round up to a millisecond.
        for source in select.select([listener, *other_end], [], [], timeout)[0]:
            if source is listener:
                client, server = listener.accept()[0], socket.create_connection((HOST, target))
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                other_end |= {client: server, server: client}
                servers.add(server)
            elif source not in other_end:
                continue
            elif not (data := _receive(source)):
                for end in (source, other_end[source]):
                    del other_end[end]
                    servers.discard(end)
                    end.close()
            elif source in servers:
                replies.append((time.monotonic() + delay, other_end[source], data))
            else:
                _send(other_end[source], data)
        while replies and replies[0][0] <= time.monotonic():
            _send(*replies.popleft()[1:])


def _receive(source: socket.socket) -> bytes:
    try:
        return source.recv(1 << 16)
    except OSError:
        return b""


def _send(sink: socket.socket, data: bytes) -> None:
    with contextlib.suppress(OSError):
        sink.sendall(data)


if __name__ == "__main__":
    with socket.create_server((HOST, int(sys.argv[1]))) as listening:
        print("ready", flush=True)
        relay(listening, int(sys.argv[2]), float(sys.argv[3]))
