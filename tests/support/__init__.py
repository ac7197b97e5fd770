"""What a test module imports. Workers import test modules too, so this stays light."""

import os

import pytest

from harness import Journal, find_binary, max_overlap, wait_until

__all__ = ["POOLS", "TIMEOUT", "TTL", "journal", "max_overlap", "need", "wait_until"]

POOLS = ["prefork", "solo", "threads", "gevent", "eventlet"]

#: The lease in tests, in seconds.
TTL = 2

#: How long to wait for what should happen at once. Generous, because only a failure spends it.
TIMEOUT = 30

journal = Journal()


def need(*binaries: str) -> str:
    """The path of the first of ``binaries`` that is installed. With none, skip; in CI, fail."""
    if path := find_binary(*binaries):
        return path
    reason = f"{' or '.join(binaries)} is not installed"
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason)
    return pytest.skip(reason)
