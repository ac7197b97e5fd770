"""Counts a process's requests about locks, and how many of them it waits for.

It watches redis-py's connections, so it treats every library alike. A wait is the first read
after a write: a reply that is only collected along with a later one has cost no wait.
"""

import socket
import threading
from pathlib import Path

#: Every contender keeps its locks in this database, which tells them from the broker's traffic.
LOCK_DB = 1
SENT, WAITED = b"s", b"w"


def count(path: Path) -> None:
    from redis.connection import Connection

    log, asked = path.open("ab", buffering=0), set()
    send = Connection.send_packed_command

    def send_packed_command(self, *args, **kwargs):
        send(self, *args, **kwargs)
        # Calls and bodies run in the main thread. No job waits for another thread's requests.
        if int(self.db) == LOCK_DB and threading.current_thread() is threading.main_thread():
            asked.add(self._sock)
            log.write(SENT)

    def counted(read):
        def receive(self, *args):
            if self in asked:
                asked.remove(self)
                log.write(WAITED)
            return read(self, *args)

        return receive

    Connection.send_packed_command = send_packed_command
    socket.socket.recv = counted(socket.socket.recv)
    socket.socket.recv_into = counted(socket.socket.recv_into)  # hiredis's way
