"""An exchange can make several deliveries of one message: a fanout, or a direct or topic exchange
with several matching bindings. Each is a message of its own.

They arrive with one message name, so all but one would be dropped as copies. Each is therefore
renamed after the queue that it came through. It is not named after the worker, because workers can
share that queue, and a redelivery to another of them must still be known for a copy. The exception
is the Redis broker, where each worker gets a broadcast of its own.
"""

from __future__ import annotations

from typing import Any

from ..brokers.routing import reaches_several_queues
from ..delivery import name_from
from .request import SingletonRequest


def rename_after_its_queue(request: SingletonRequest, consumer: Any) -> None:
    """Renames a message that an exchange may have put into several queues, so that those deliveries
    are not dropped as copies of each other. Its task id stays, and the task's policy still applies
    to each. ``sent_as`` in its header keeps the caller's name for it, and shows that a worker has
    renamed it already. Only the request's header changes, so a redelivery is renamed again, to the
    same name."""
    receiver = "sent_as" not in request.header and _queue_or_worker_name(
        request, consumer.task_consumer
    )
    if receiver and (delivery := request.delivery()):
        sent_as = delivery.message.call
        name = name_from(f"{sent_as} {receiver}")
        request.write_header(delivery.header_now(call=name, sent_as=sent_as))


def _queue_or_worker_name(request: SingletonRequest, tasks: Any) -> str | None:
    """What tells this delivery from the others that its exchange has made: its queue's name, or the
    worker's for a broadcast on Redis. None unless it came through a fanout, or through a direct or
    topic exchange that routes it to several of the app's queues. ``tasks`` is Celery's kombu
    consumer."""
    if not (exchange := request.delivery_info["exchange"]):
        return None
    bound = [str(queue.name) for queue in tasks.queues if exchange in _fanouts_of(queue)]
    arrived_in: str | None = getattr(request.message, "singleton_queue", None)
    if not bound:
        return arrived_in if reaches_several_queues(request.app, request.message) else None
    queue = arrived_in if arrived_in in bound else bound[0]
    # On Redis a fanout is publish and subscribe: each worker gets it, whatever its queue's name.
    is_subscription = queue in getattr(tasks.channel, "active_fanout_queues", ())
    return str(request.hostname if is_subscription else queue)


def _fanouts_of(queue: Any) -> list[str]:
    """The names of the fanout exchanges that the queue is bound to."""
    exchanges = [queue.exchange, *(binding.exchange for binding in queue.bindings)]
    return [each.name for each in exchanges if each and each.type == "fanout"]
