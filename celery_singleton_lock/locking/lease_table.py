"""Shared memory in which a prefork child lists its leases for its parent.

A child in C code that keeps the GIL cannot renew its leases, and a killed one cannot release them.
Its parent then does both, from what it reads here.
"""

from __future__ import annotations

import mmap
import os
import pickle
import struct
import tempfile
import weakref
import zlib
from typing import Any

from billiard.reduction import DupFd

from ..store import Holder

#: Room for thousands of leases. Only the pages that are written take memory.
_SIZE = 16 * 2**20
#: A table starts with the length and the checksum of the pickled entries that follow. The child
#: writes without a lock, so the checksum is how the parent recognises a half-written table.
_HEAD = struct.Struct("II")

#: A lease's holder and its ``note``, which is the job's ``Message``, or None if it has no message.
Entry = tuple[Holder, Any]


class SharedLeaseTable:
    """The parent makes one for each child, and reads it. The child writes.

    It is a file without a name, which a forked child inherits and a spawned one is passed. So no
    other process can open it, and it is gone with the last one that has it, however that ends.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False  # The parent's thread may still read it during the exit.

    @classmethod
    def create(cls) -> SharedLeaseTable:
        table = cls(_nameless_file())
        os.fchmod(table._descriptor, 0o600)
        os.ftruncate(table._descriptor, _SIZE)
        return table

    def __reduce__(self) -> tuple[Any, ...]:
        """Billiard pickles the table when it spawns a child, which gets a duplicate descriptor."""
        return _unpickle_table, (DupFd(self._descriptor),)

    def open_for_writing(self) -> LeaseWriter:
        """The child calls this once. It maps the file, so that writes need no system call."""
        writer = LeaseWriter(mmap.mmap(self._descriptor, _SIZE))
        self._close()
        return writer

    def read(self) -> list[Entry]:
        """The child's leases. Empty while the child is writing, or if it was killed in a write."""
        size, checksum = _HEAD.unpack(os.pread(self._descriptor, _HEAD.size, 0))
        data = size and os.pread(self._descriptor, min(size, _SIZE), _HEAD.size)
        return pickle.loads(data) if data and zlib.crc32(data) == checksum else []


class LeaseWriter:
    """The child's end of a ``SharedLeaseTable``."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory

    def write(self, entries: list[Entry]) -> None:
        data = pickle.dumps(entries) if entries else b""
        if len(data) > _SIZE - _HEAD.size:  # Too many to list: only the child renews them.
            data = b""
        data = _HEAD.pack(len(data), zlib.crc32(data)) + data
        self._memory[: len(data)] = data


def _nameless_file() -> int:
    """A new file's descriptor. The file is in memory where the system allows, so that no lock's
    name is written to a disk."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("singleton-leases")
    with tempfile.TemporaryFile() as file:  # macOS
        return os.dup(file.fileno())


def _unpickle_table(duplicate: Any) -> SharedLeaseTable:
    return SharedLeaseTable(duplicate.detach())
