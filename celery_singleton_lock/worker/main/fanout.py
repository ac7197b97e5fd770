"""A fanout exchange makes several deliveries of one message, and each is a job of its own.

Each gets its own name, or all but one would be dropped as copies. It is named for the queue that it
came through, which several workers may share: there a redelivery to another worker is a copy.
"""

from __future__ import annotations

from typing import Any

from ..delivery import name_from
from .request import WatchedRequest


def name_for_its_queue(request: WatchedRequest, consumer: Any) -> None:
    """Does nothing to a message that has not come through a fanout exchange, or has its name."""
    receiver = "sent_as" not in request.header and _receiver(request, consumer.task_consumer)
    if receiver and (delivery := request.delivery()):
        sent_as = delivery.message.call
        name = name_from(f"{sent_as} {receiver}")
        request.write_header(delivery.header_now(call=name, sent_as=sent_as))


def _receiver(request: WatchedRequest, tasks: Any) -> str | None:
    """What tells this delivery from the others that its exchange has made."""
    if not (exchange := request.delivery_info["exchange"]):
        return None
    fed = [str(queue.name) for queue in tasks.queues if exchange in _fanouts_of(queue)]
    if not fed:
        return None
    arrived_in = getattr(request.message, "singleton_queue", None)
    queue = arrived_in if arrived_in in fed else fed[0]
    # On Redis a fanout is publish and subscribe: each worker gets it, whatever its queue's name.
    is_subscription = queue in getattr(tasks.channel, "active_fanout_queues", ())
    return str(request.hostname if is_subscription else queue)


def _fanouts_of(queue: Any) -> list[str]:
    exchanges = [queue.exchange, *(binding.exchange for binding in queue.bindings)]
    return [each.name for each in exchanges if each and each.type == "fanout"]
