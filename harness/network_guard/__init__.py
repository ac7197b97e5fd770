"""Refuses every connection to an address that the harness did not set up.

A client that loses its address falls back to a default, such as ``localhost:6379``, where a
developer may have a server of their own. After ``enforce()``, this process and every Python that it
starts can reach only the ports of ``reserve_port()`` and the Unix sockets of the temporary folder.
"""

import os
import runpy
from pathlib import Path

from harness import reaper

_FOLDER = Path(__file__).resolve().parent
#: ``sitecustomize.py`` reads this name too.
_LOG_VARIABLE = "HARNESS_REFUSED_CONNECTIONS"


def enforce() -> None:
    """Starts a new list of refusals, which the processes that start from here on share."""
    log = reaper.scratch_directory("network-guard") / "refused"
    log.touch()
    was_enforced = _LOG_VARIABLE in os.environ
    os.environ[_LOG_VARIABLE] = str(log)
    os.environ.update(passed_on(os.environ))
    if not was_enforced:
        runpy.run_path(str(_FOLDER / "sitecustomize.py"))


def passed_on(env) -> dict[str, str]:
    """``env``, with what makes a new Python enforce the guard if this process does."""
    paths = [path for path in env.get("PYTHONPATH", "").split(os.pathsep) if path]
    if _LOG_VARIABLE not in os.environ or str(_FOLDER) in paths:
        return dict(env)
    return {**env, "PYTHONPATH": os.pathsep.join([*paths, str(_FOLDER)])}


def take_refusals() -> list[str]:
    """One line for each connection that any of the processes was refused since the last call."""
    log = Path(os.environ[_LOG_VARIABLE])
    lines = log.read_text().splitlines()
    if lines:
        log.write_text("")
    return lines
