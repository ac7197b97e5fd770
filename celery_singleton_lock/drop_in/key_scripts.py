"""The requests to Redis that read a key or change its expiry, and the rule for whose key it is."""

from __future__ import annotations

import math
import re
from typing import Any

from kombu.utils.encoding import ensure_bytes

#: What PTTL gives for a key without a timeout.
FOR_EVER = -1

#: It is a script so that a server which refuses scripts fails before a lease has begun.
READ = "return {redis.call('GET', KEYS[1]), redis.call('PTTL', KEYS[1])}"
#: Returns whether the key has the value ARGV[1], and if so makes it last for at least ARGV[2] ms.
#: It never shortens the key, so a renewal that arrives after RESTORE does not undo that.
EXTEND = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
local left = redis.call('PTTL', KEYS[1])
if left >= 0 and left < tonumber(ARGV[2]) then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
return 1
"""
#: If the key has the value ARGV[1], it expires in ARGV[2] ms. With 0 it is deleted.
EXPIRE = """
if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
"""
#: If the key has the value ARGV[1], it gets ARGV[2] ms, or no timeout for -1. A key that has more
#: than the lease (ARGV[3]) left is not on that lease, and stays as it is.
RESTORE = """
local left = redis.call('PTTL', KEYS[1])
if redis.call('GET', KEYS[1]) == ARGV[1] and left >= 0 and left <= tonumber(ARGV[3]) then
  if ARGV[2] == '-1' then redis.call('PERSIST', KEYS[1])
  else redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
end
"""

_TASK_ID = re.compile(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def is_of_another_call(value: str | bytes | None, task_id: str) -> bool:
    """Whether a key's value is a task id as Celery makes them, and not this one. Any other value
    counts as this call's, because celery-once stores a random token that names no call."""
    found = ensure_bytes(value or b"")
    return bool(_TASK_ID.fullmatch(found)) and found != ensure_bytes(task_id)


def run_on_own_key(client: Any, script: str, key: str, task_id: str, seconds: float) -> None:
    """Runs EXTEND or EXPIRE for a process that does not know the value of the task's key."""
    if (value := client.get(key)) is not None and not is_of_another_call(value, task_id):
        client.eval(script, 1, key, value, milliseconds(seconds))


def milliseconds(seconds: float) -> int:
    return FOR_EVER if seconds == math.inf else max(math.ceil(seconds * 1000), 0)
