"""What the library replaces in other libraries, and which of their private names it uses.

This folder has the patches that any process may need, and ``worker/patches/`` has those that only a
worker needs. No other module may do either, which ``tests/project/test_layers.py`` checks.

Each patch is a function with the decorator ``@patch``. Its docstring gives the reason for it, and
what happens if the other library changes. Its code first checks that the other library is as the
patch expects (see ``checks.py``), and then installs the replacement, if there is one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, ParamSpec

P = ParamSpec("P")


@dataclass(frozen=True)
class Patch(Generic[P]):
    #: What is patched, as the warning about a failed patch names it.
    name: str
    #: Checks the other library and installs the patch. Any exception means that the patch failed.
    install: Callable[P, None]
    #: For a worker's patch: whether the main process cannot follow a request at all without it.
    #: Requests then go to the pool untouched, and a job waits for its locks in its pool slot.
    is_essential: bool


def patch(name: str, *, essential: bool = False) -> Callable[[Callable[P, None]], Patch[P]]:
    return lambda install: Patch(name, install, essential)


class PatchInstaller:
    """Installs patches, and keeps the cause of each failure so that one warning can list them."""

    def __init__(self) -> None:
        #: The cause of each failure, by the patch's name.
        self.failures: dict[str, str] = {}
        self.lacks_essential_patch = False

    def apply(self, patch: Patch[P], *args: P.args, **kwargs: P.kwargs) -> bool:
        """Installs the patch with these arguments. It returns False if that fails."""
        try:
            patch.install(*args, **kwargs)
        except Exception as error:
            self.failures[patch.name] = str(error) or type(error).__name__
            self.lacks_essential_patch |= patch.is_essential
            return False
        return True

    def describe_failures(self) -> str:
        return "; ".join(f"{name} ({cause})" for name, cause in self.failures.items())
