"""The public names of celery-once and celery-singleton, on top of this library's locks.

In both libraries a caller sets a key before it publishes, a call that finds the key set is a
duplicate, and the worker deletes the key when the job has ended. The tasks here set and delete the
very same keys, so their processes can be mixed with the other library's. They add two things:

- ``task.py``: a worker runs each body under a lock that is named after the key.
- ``abandoned_keys.py``: a worker also deletes the key of a job that was killed, revoked or lost.

Nothing else in the package imports this folder.
"""
