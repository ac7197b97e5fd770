"""Counts a process's requests about locks, and how many of them it waits for.

It watches redis-py's connections, so it treats every library alike. A wait is the first read
after a write: a reply that is only collected along with a later one has cost no wait.
"""

import threading
from pathlib import Path

#: Every contender keeps its locks in this database, which tells them from the broker's traffic.
LOCK_DB = 1
SENT, WAITED = b"s", b"w"


def count(path: Path) -> None:
    from redis.connection import Connection

    log = path.open("ab", buffering=0)
    send, read = Connection.send_packed_command, Connection.read_response

    def send_packed_command(self, *args, **kwargs):
        send(self, *args, **kwargs)
        # Calls and bodies run in the main thread. No job waits for another thread's requests.
        if int(self.db) == LOCK_DB and threading.current_thread() is threading.main_thread():
            self.bench_has_asked = True
            log.write(SENT)

    def read_response(self, *args, **kwargs):
        if vars(self).pop("bench_has_asked", False):
            log.write(WAITED)
        return read(self, *args, **kwargs)

    Connection.send_packed_command, Connection.read_response = send_packed_command, read_response
