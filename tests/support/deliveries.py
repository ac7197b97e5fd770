"""Follows a message through a worker, and has a Redis broker deliver it again."""

import psutil

from harness import wait_until
from tests.support.leaks import library_keys, undelivered


def wait_in_line(celery_setup, *results) -> None:
    """Until a worker has tried each of these messages, and found that it cannot run yet."""
    for result in results:
        celery_setup.wait_for_record("waiting", task_id=result.id)


def wait_until_settled(redis_server) -> None:
    """Until no message, claim or lock is left: whatever was going to run has run."""
    client = redis_server.client
    wait_until(lambda: not (library_keys(client) or undelivered(client)), "all work to end")


def deliver_again(celery_setup, result) -> None:
    """Does to an unacknowledged message what the visibility timeout does."""
    received = f"[{result.id}] received"
    celery_setup.wait_for_log(received)
    before = celery_setup.logs().count(received)
    with celery_setup.app.connection_for_write() as connection:
        channel = connection.default_channel
        held = channel.client.hgetall(channel.unacked_key)
        (tag,) = (tag for tag, message in held.items() if result.id.encode() in message)
        channel.qos.restore_by_tag(tag)
    celery_setup.wait_for_log(received, count=before + 1)


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def stored_state(result) -> str:
    """What the backend has now. A result object keeps the first final state that it reads."""
    return result.backend.get_task_meta(result.id, cache=False)["status"]
