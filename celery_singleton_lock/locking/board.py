"""Memory in which a prefork child shows its parent what it holds.

A child in C code that keeps the GIL cannot renew its leases, and a killed one cannot release them.
Its parent then does both, from what it reads here.
"""

from __future__ import annotations

import mmap
import os
import pickle
import struct
import zlib
from typing import Any

from ..store import Holder

#: Room for thousands of leases. Only the pages that are written take memory.
_SIZE = 16 * 2**20
#: The child's process id, then the length and the checksum of what follows.
_HEAD = struct.Struct("III")

#: A holder, and what its owner wants the parent to know besides.
Entry = tuple[Holder, Any]


class Board:
    """Made before a fork. The child writes, and the parent reads."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _SIZE)

    @property
    def pid(self) -> int:
        """The child's; 0 until it has written."""
        return int(_HEAD.unpack_from(self._memory)[0])

    def write(self, entries: list[Entry]) -> None:
        data = pickle.dumps(entries) if entries else b""
        if len(data) > _SIZE - _HEAD.size:  # The child is on its own.
            data = b""
        data = _HEAD.pack(os.getpid(), len(data), zlib.crc32(data)) + data
        self._memory[: len(data)] = data

    def read(self) -> list[Entry]:
        """Empty while the child is writing, and if it was killed in the middle of that."""
        _, size, checksum = _HEAD.unpack_from(self._memory)
        data = self._memory[_HEAD.size : _HEAD.size + size]
        return pickle.loads(data) if data and zlib.crc32(data) == checksum else []
