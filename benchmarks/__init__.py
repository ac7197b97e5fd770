"""This library beside plain Celery and its peers, on real Redis servers and workers."""
