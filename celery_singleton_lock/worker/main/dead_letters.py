"""A message that its task has rejected can come back from RabbitMQ's dead-letter exchange, through
a queue that delays it or because someone replays it. It is then to run again.

Its marker in Redis says that it is over, so it would be dropped as a copy. It is therefore renamed
after the number of its rejections, which every delivery of that return counts alike.
"""

from __future__ import annotations

from ..brokers.rabbitmq.holding_queues import times_rejected
from ..delivery import name_from
from .request import SingletonRequest


def rename_if_rejected_before(request: SingletonRequest) -> None:
    """Gives a new name to a message that a task queue has dead-lettered for a rejection, so that
    its old marker does not drop it as a copy. Only the name in the request's header changes: the
    task id and kombu's message stay as they are."""
    if (rejections := times_rejected(request.message)) and (delivery := request.delivery()):
        name = name_from(f"{delivery.message.call} rejected {rejections}")
        request.write_header(delivery.header_now(call=name))
