"""Records which messages enter a Redis broker, and which a worker gives up for good.

That tells a message that the broker lost from one that the package dropped. It listens in kombu's
transport, and knows a message by the delivery tag that it has anyway. A header or a signal
receiver of its own would change which calls the package merges.
"""

from kombu.transport.redis import Channel

from chaos.log import record


def install() -> None:
    publish, ack, reject = Channel.basic_publish, Channel.basic_ack, Channel.basic_reject

    def basic_publish(self, message, *args, **kwargs):
        reply = publish(self, message, *args, **kwargs)  # This gives it its tag.
        if "task" in (headers := message["headers"]):
            record("sent", id=headers["id"], message=message["properties"]["delivery_tag"])
        return reply

    def basic_ack(self, delivery_tag, *args, **kwargs):
        record("acked", message=delivery_tag)
        return ack(self, delivery_tag, *args, **kwargs)

    def basic_reject(self, delivery_tag, requeue=False):
        if not requeue:
            record("acked", message=delivery_tag)
        return reject(self, delivery_tag, requeue)

    Channel.basic_publish = basic_publish
    Channel.basic_ack = basic_ack
    Channel.basic_reject = basic_reject
