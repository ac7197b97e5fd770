"""What the library replaces in a worker's Celery, kombu and py-amqp, and their private names.

The package's top-level ``patches/`` says how a patch is written. If one of these fails, the worker
still starts, on the plain path: it holds no message, as on SQS, and logs one warning. If that patch
is ``essential``, ``SingletonStep`` is off too, and a job waits for its locks in its pool slot.
"""

from __future__ import annotations

import logging
from typing import Any

from ...patches import Patch, PatchInstaller, patch
from ...runtime import report

__all__ = ["Patch", "Patches", "patch", "patches_of"]


class Patches(PatchInstaller):
    """Installs one worker's patches, and tells what the worker can do without those that failed."""

    _has_warned = False

    @property
    def can_hold_messages(self) -> bool:
        """False if any patch has failed. The worker then takes the plain path. This is read only as
        the worker starts. From then on, ``Broker.holds`` tells whether it holds messages."""
        return not self.failures

    @property
    def can_watch_requests(self) -> bool:
        """Whether the main process can intercept a request on its way to and from the pool. It is
        False if an essential patch has failed, and ``SingletonStep`` is then off."""
        return not self.lacks_essential_patch

    def warn_of_failures(self) -> None:
        """Logs one warning for the worker, however often it is called. A failure that comes after
        that warning is not logged."""
        if not self.failures or self._has_warned:
            return
        self._has_warned = True
        waits = "is published again" if self.can_watch_requests else "waits in its pool slot"
        message = (
            "celery-singleton-lock cannot use this part of the worker: %s. Locks still keep jobs "
            'apart, but the worker holds no message: a job whose lock is taken %s, "wait" keeps '
            "no order, and if the worker dies its jobs fare as in plain Celery."
        )
        causes = self.describe_failures()
        report.log(logging.WARNING, "plain_path", message, causes, waits, patches=[*self.failures])


def patches_of(worker: Any) -> Patches:
    """Returns the ``Patches`` of ``worker``, which is Celery's ``WorkController``."""
    patches: Patches = vars(worker).setdefault("singleton_patches", Patches())
    return patches
