"""The ``celery singleton`` commands and ``lock_status()``: what an operator can see and repair."""
