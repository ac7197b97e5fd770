"""What clients ask of a Redis server, as ``MONITOR`` tells it."""

import ast
import contextlib
import re
import socket
from collections.abc import Iterator

from harness import RedisServer

_WORD = re.compile(r'"(?:[^"\\]|\\.)*"')


@contextlib.contextmanager
def commands(server: RedisServer) -> Iterator[list[tuple[int, str]]]:
    """A list that, once the block ends, holds each command that was run during it, by a client or
    by a script: the number of its database, and its words in quotes."""
    seen: list[tuple[int, str]] = []
    address = (server.host, server.port)
    with socket.create_connection(address, timeout=60) as wire, wire.makefile() as lines:
        wire.sendall(b"MONITOR\r\n")
        lines.readline()
        yield seen
        server.client.echo("the end")
        for line in lines:  # +<time> [<database> <client>] <words>
            origin, _, command = line.partition("] ")
            if command.startswith('"ECHO"'):
                break
            seen.append((int(origin.split()[1].lstrip("[")), command))


@contextlib.contextmanager
def script_calls(server: RedisServer) -> Iterator[list[list[bytes]]]:
    """A list that, once the block ends, holds the words of each script call made during it."""
    calls: list[list[bytes]] = []
    with commands(server) as seen:
        yield calls
    for _, command in seen:
        if command.startswith('"EVAL'):
            calls.append([ast.literal_eval(f"b{word}") for word in _WORD.findall(command)])
