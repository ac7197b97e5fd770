"""Imported by a worker, this makes any RabbitMQ act as one that denies a global prefetch count,
which kombu asks for all the same: the count silently applies to each subscription."""

from amqp import Channel, spec
from kombu.transport.pyamqp import Transport

from celery_singleton_lock.worker.brokers.rabbitmq import prefetch

_send_method = Channel.send_method


def _deny(channel, method, layout=None, args=None, *more, **options):
    if method == spec.Basic.Qos:
        args = (*args[:2], False)
    return _send_method(channel, method, layout, args, *more, **options)


Channel.send_method = _deny
Transport.qos_semantics_matches_spec = lambda self, connection: False
prefetch._can_deny_global_prefetch = lambda consumer: True
