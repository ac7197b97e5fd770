"""What clients ask of a Redis server, as ``MONITOR`` tells it."""

import ast
import contextlib
import re
import socket
from collections.abc import Iterator

from harness import RedisServer

_WORD = re.compile(r'"(?:[^"\\]|\\.)*"')


@contextlib.contextmanager
def script_calls(server: RedisServer) -> Iterator[list[list[bytes]]]:
    """A list that, once the block ends, holds the words of each script call made during it."""
    calls: list[list[bytes]] = []
    address = (server.host, server.port)
    with socket.create_connection(address, timeout=60) as wire, wire.makefile() as lines:
        wire.sendall(b"MONITOR\r\n")
        lines.readline()
        yield calls
        server.client.echo("the end")
        for line in lines:
            command = line.partition("] ")[2]
            if command.startswith('"ECHO"'):
                break
            if command.startswith('"EVAL'):
                calls.append([ast.literal_eval(f"b{word}") for word in _WORD.findall(command)])
