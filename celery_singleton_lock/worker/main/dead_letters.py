"""A message that its task has rejected can come back from RabbitMQ's dead-letter exchange, through
a queue that delays it or because someone replays it. It is then to run again.

Its marker in Redis says that it is over, so it would be dropped as a copy. It is therefore renamed
after the number of its rejections, which every delivery of that return counts alike.
"""

from __future__ import annotations

from ..brokers.rabbitmq.holding_queues import times_rejected
from ..delivery import name_from
from .request import SingletonRequest


def name_for_its_return(request: SingletonRequest) -> None:
    """Renames a message that a task queue has dead-lettered for a rejection."""
    if (rejections := times_rejected(request.message)) and (delivery := request.delivery()):
        name = name_from(f"{delivery.message.call} rejected {rejections}")
        request.write_header(delivery.header_now(call=name))
