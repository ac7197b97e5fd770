"""The public names of celery-once and celery-singleton.

In both libraries a caller sets a key before it publishes, a call that finds the key set is a
duplicate, and the worker deletes the key when the job has ended. The tasks here are ordinary Celery
tasks that set and delete the very same keys, so their processes can be mixed with the other
library's. They take none of this library's locks. They add two things:

- ``key_lease.py``: while a body runs, its key has a renewed lease in place of its timeout.
  ``key_scripts.py`` has its scripts, and ``backup_renewal.py`` renews when its thread cannot.
- ``main_process.py``: the worker's main process renews too, and frees the key of a job that was
  revoked or has lost its pool child.

Nothing else in the package knows of this folder.
"""
