"""What any library pays that claims, confirms, acquires and releases.

It sends those four requests over a bare socket, waits for three, and locks nothing: each script
only reads the clock and writes one key.
"""

import os
import socket
from functools import cache
from urllib.parse import urlsplit

import redis
from celery import Task

_SCRIPT = "redis.call('SET', KEYS[1], redis.call('TIME')[1], 'EX', 1)"


def task_class(lock_url: str) -> type[Task]:
    with redis.Redis.from_url(lock_url) as client:
        request = f"EVALSHA {client.script_load(_SCRIPT)} 1 floor\r\n".encode()
    unread = 0

    @cache
    def connection(pid: int) -> socket.socket:
        url = urlsplit(lock_url)
        wire = socket.create_connection((url.hostname, url.port), timeout=60)
        wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return wire

    def ask(*, wait: bool = True) -> None:
        nonlocal unread
        wire = connection(os.getpid())
        wire.sendall(request)
        unread += 1
        while wait and unread:
            if not (replies := wire.recv(1024)).startswith(b"$-1"):
                raise ConnectionError(f"Redis answered {replies!r}")
            unread -= replies.count(b"\n")

    class Floor(Task):
        def apply_async(self, *args, **kwargs):
            ask()
            result = super().apply_async(*args, **kwargs)
            ask(wait=False)
            return result

        def __call__(self, *args, **kwargs):
            ask()
            return self.run(*args, **kwargs)

        def after_return(self, *_):
            ask()

    return Floor
