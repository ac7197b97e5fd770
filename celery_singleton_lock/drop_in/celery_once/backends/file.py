"""Keeps each key as an empty file, whose age counts against its timeout."""

from __future__ import annotations

import hashlib
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..exceptions import AlreadyQueued


def key_to_lock_name(key: str) -> str:
    """The file's name: the start of the key and its hash. celery-once hashes the key as Latin-1,
    and fails on any other character."""
    digest = hashlib.md5(key.encode("latin-1", "backslashreplace"), usedforsecurity=False)
    return f"{key[:17]}_{digest.hexdigest()}"


class File:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.location = settings.get("location") or str(Path(tempfile.gettempdir(), "celery_once"))
        Path(self.location).mkdir(parents=True, exist_ok=True)

    def raise_or_lock(self, key: str, timeout: float) -> None:
        path = Path(self.location, key_to_lock_name(key))
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            if (remaining := timeout - (time.time() - path.stat().st_mtime)) > 0:
                raise AlreadyQueued(remaining) from None
            path.touch()

    def clear_lock(self, key: str) -> None:
        Path(self.location, key_to_lock_name(key)).unlink(missing_ok=True)
