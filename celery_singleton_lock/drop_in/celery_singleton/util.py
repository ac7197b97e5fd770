"""Names a key. Keys must equal celery-singleton's character for character."""

from __future__ import annotations

import hashlib
import json
from typing import Any

DEFAULT_PREFIX = "SINGLETONLOCK_"


def generate_lock(
    task_name: str, task_args: Any = None, task_kwargs: Any = None, key_prefix: str = DEFAULT_PREFIX
) -> str:
    """The arguments count as they were given, so ``f(1)`` and ``f(x=1)`` have different keys."""
    parts = [json.dumps(part, sort_keys=True) for part in (task_args or [], task_kwargs or {})]
    digest = hashlib.md5("".join([task_name, *parts]).encode(), usedforsecurity=False)
    return key_prefix + digest.hexdigest()
