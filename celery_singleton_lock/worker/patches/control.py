"""Remote commands. Celery has one table of them for a process, so each is replaced only once."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from ...patches import patch
from ...patches.checks import Changed

#: It gets the worker's consumer, and the task ids and the stamps that are being revoked. It is
#: called for ``revoke``, ``terminate`` and ``revoke_by_stamped_headers``, before Celery acts.
RevokeListener = Callable[[Any, list[Any], dict[str, Any]], None]


def _commands(*names: str) -> dict[str, Callable[..., Any]]:
    """Returns Celery's table of commands, or raises ``Changed`` if one of these is not in it."""
    from celery.worker.control import Panel

    for name in names:
        if name not in Panel.data:
            raise Changed(f"there is no command {name}")
    commands: dict[str, Callable[..., Any]] = Panel.data
    return commands


@patch("the revoke commands")
@cache
def intercept_revokes(listener: RevokeListener) -> None:
    """A worker stores ``REVOKED`` as soon as it gets the command, and from then on no call may join
    that job. But Celery sends no signal until it receives the job's message. So each revoke command
    is wrapped, and calls ``listener`` first. If that raises, the command is not carried out.

    If Celery changes them: calls can join a revoked job until a worker has received its message.
    The worker takes the plain path.
    """

    def with_listener(command: Callable[..., Any]) -> Callable[..., Any]:
        def handle(state: Any, **arguments: Any) -> Any:
            """Takes the place of one command. It only reads the arguments, and passes them on."""
            ids, stamps = arguments.get("task_id") or [], arguments.get("headers") or {}
            if isinstance(stamps, list):  # The command line sends ["name=value", ...].
                stamps = {name: value for name, _, value in (s.partition("=") for s in stamps)}
            listener(
                state.consumer, list(ids) if isinstance(ids, (list, tuple, set)) else [ids], stamps
            )
            return command(state, **arguments)

        return handle

    names = ("revoke", "terminate", "revoke_by_stamped_headers")
    commands = _commands(*names)
    for name in names:
        commands[name] = with_listener(commands[name])


@patch("the inspect commands")
def show_waiting_jobs(amend_all: Callable[[], None]) -> None:
    """Celery does not count a job that waits in line as reserved, so ``celery inspect`` would not
    show it. ``amend_all`` adds such jobs to the replies, by ``amend_replies``.

    If Celery changes them: the worker takes the plain path, where no job waits in line.
    """
    _commands("reserved", "dump_reserved", "query_task")
    amend_all()


def amend_replies(name: str, amend: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
    """Wraps a remote command, so that its reply is what ``amend`` returns.

    ``amend`` is given the worker's state, Celery's own reply, and the command's arguments. Each
    call of this function wraps the command once more, and an error of ``amend`` is not caught here.
    """
    commands = _commands(name)
    command = commands[name]
    commands[name] = lambda state, **given: amend(state, command(state, **given), given)
