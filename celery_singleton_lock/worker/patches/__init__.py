"""What the library replaces in Celery's worker, and the private names that it reads there.

Each patch's docstring gives its reason, and what happens if Celery changes. Its code first checks
that it can take hold. If any cannot, the worker still starts, on the plain path: it holds no
message, as on SQS, and logs one warning. The brokers' patches are in ``worker/brokers/``.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec

from ...runtime import report

P = ParamSpec("P")


@dataclass(frozen=True)
class Patch(Generic[P]):
    #: As the warning names it.
    name: str
    #: Checks and installs it. Any exception means that it has not taken hold.
    install: Callable[P, None]
    #: Whether the main process needs it to follow a request at all. Without such a patch,
    #: requests go to the pool untouched, and a job waits for its locks in its pool slot.
    is_essential: bool


def patch(name: str, *, essential: bool = False) -> Callable[[Callable[P, None]], Patch[P]]:
    return lambda install: Patch(name, install, essential)


class Patches:
    """How one worker's patches have fared."""

    def __init__(self) -> None:
        #: By the name of each patch that has not taken hold, the cause.
        self._failures: dict[str, str] = {}
        self.can_watch_requests = True

    @property
    def can_hold_messages(self) -> bool:
        return not self._failures

    def apply(self, patch: Patch[P], *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            patch.install(*args, **kwargs)
        except Exception as error:
            self._failures[patch.name] = str(error) or type(error).__name__
            self.can_watch_requests &= not patch.is_essential

    def warn_of_failures(self) -> None:
        if not self._failures:
            return
        causes = "; ".join(f"{name} ({cause})" for name, cause in self._failures.items())
        waits = "is published again" if self.can_watch_requests else "waits in its pool slot"
        message = (
            "celery-singleton-lock cannot use this part of the worker: %s. Locks still keep jobs "
            'apart, but the worker holds no message: a job whose lock is taken %s, "wait" keeps '
            "no order, and if the worker dies its jobs fare as in plain Celery."
        )
        report.log(logging.WARNING, "plain_path", message, causes, waits, patches=[*self._failures])


def patches_of(worker: Any) -> Patches:
    """``worker`` is Celery's ``WorkController``."""
    patches: Patches = vars(worker).setdefault("singleton_patches", Patches())
    return patches
