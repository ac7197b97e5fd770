"""Holding locks: leases, their heartbeat, ``hold()`` and interruption. It knows no messages."""
