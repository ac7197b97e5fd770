"""Imported by a worker, this makes it treat any RabbitMQ as kombu 5.7 treats RabbitMQ 4."""

from kombu.transport.pyamqp import Transport

Transport.qos_semantics_matches_spec = lambda self, connection: True
