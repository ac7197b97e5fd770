"""Holding messages on RabbitMQ. Start at ``broker.py``."""
