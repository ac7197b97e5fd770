"""Kombu's transport for Google Cloud Pub/Sub."""

from __future__ import annotations

from functools import partial
from typing import Any

from ...patches.checks import replace
from . import patch


@patch("the Pub/Sub client's publish")
def await_each_publish(client: Any, timeout: float) -> None:
    """Google's client only buffers a message, and kombu discards the future that tells whether it
    arrived. This makes ``publish`` wait for that future. ``client`` belongs to the connection that
    publishes copies, so the worker's other publishing is not changed.

    If either changes: the copy counts as failed, which is logged, and the original is kept.
    """
    publish = partial(type(client).publish, client)

    def publish_and_wait(*args: Any, **options: Any) -> Any:
        return publish(*args, **options).result(timeout)

    replace(client, "publish", lambda _: publish_and_wait)
