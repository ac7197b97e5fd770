"""Works out which queue a job was sent to. Redis stores only the route that the call itself gave,
so otherwise the app's routers are asked.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from celery.app.routes import MapRoute

from ..store.admin import Entry

if TYPE_CHECKING:
    from celery import Celery

Call = tuple[Sequence[Any], Mapping[str, Any]]


def with_queue(app: Celery, entry: Entry, call: Call | None = None) -> Entry:
    """Returns the entry of a queued job with its ``queue`` filled in.

    Without the ``call``'s arguments, a router that is a function may give another queue than it
    gave the job. Then ``_route`` is set to None, and the text calls it the task's usual queue.
    """
    if entry.state not in ("queued", "retrying"):
        return entry
    if chosen := _chosen(app, entry._route or ""):
        return replace(entry, queue=chosen)
    with suppress(Exception):  # A router is the user's code, and may need the arguments.
        task, router = app.tasks.get(entry.task), app.amqp.router
        own = {"queue": task.queue} if getattr(task, "queue", None) else {}
        queue = router.route(own, entry.task, *call or ((), {}), task)["queue"].name
        is_sure = call or own or all(isinstance(each, MapRoute) for each in router.routes)
        return replace(entry, queue=queue, _route=entry._route if is_sure else None)
    return entry


def _chosen(app: Celery, route: str) -> str | None:
    """The queue that the call itself chose, if any. ``route`` is the call's queue, exchange,
    routing key and priority, joined by spaces, with "None" for each that it did not give.
    """
    queue, _, key, _ = route.rsplit(" ", 3) if route.count(" ") >= 3 else ["None"] * 4
    if queue != "None" or key == "None":
        return None if queue == "None" else queue
    return next((name for name, each in app.amqp.queues.items() if each.routing_key == key), key)
