"""Holding messages on a Redis broker. Start at ``broker.py``."""
