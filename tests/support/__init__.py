"""What a test module imports. Workers import test modules too, so this stays light."""

import os

import pytest

from harness import Journal, find_binary, max_overlap, wait_until

__all__ = [
    "LONG_TTL",
    "POOLS",
    "TIMEOUT",
    "TTL",
    "journal",
    "long_lease",
    "max_overlap",
    "need",
    "short_lease",
    "wait_until",
]

POOLS = ["prefork", "solo", "threads", "gevent", "eventlet"]

#: The usual lease in tests, in seconds. It outlasts every wait, so no test passes because a lease
#: lapsed, or fails because a busy machine made a heartbeat late.
LONG_TTL = 90

#: The lease for tests about leases. A module that imports this name measures time by it, so there
#: it is the usual one.
TTL = 2

long_lease = pytest.mark.settings(singleton_lock_ttl=LONG_TTL)
short_lease = pytest.mark.settings(singleton_lock_ttl=TTL)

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
