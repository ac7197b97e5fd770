"""Putting jobs in line in a known order, and looking at the lines."""

from typing import Any

from redis import Redis

from harness import wait_until
from tests.support import LONG_TTL

__all__ = ["LONG_TTL", "in_line", "redeliver", "tickets", "wait_for_tickets"]


def in_line(setup: Any, result: Any) -> Any:
    """Waits until the job has reached a worker and found that it must wait."""
    setup.wait_for_record("waiting", task_id=result.id)
    return result


def tickets(client: Redis, lock: str = "") -> int:
    """How many tickets stand in all lines, or in one lock's."""
    return sum(client.zcard(key) for key in client.scan_iter(f"{{*}}:1:line:*{lock}", count=1000))


def wait_for_tickets(client: Redis, count: int) -> None:
    wait_until(lambda: tickets(client) == count, lambda: f"{count} tickets, not {tickets(client)}")


def redeliver(app: Any, older_than: float = 0.001) -> None:
    """The Redis broker's look for unacknowledged messages, which a worker takes only rarely."""
    with app.connection_for_write(transport_options={"visibility_timeout": older_than}) as broker:
        broker.default_channel.qos.restore_visible(num=1000, interval=1)
