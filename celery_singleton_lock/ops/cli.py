"""``celery singleton``. Every ``celery`` run imports this, so it only declares the commands."""

from __future__ import annotations

from typing import Any

import click
from celery.bin.base import JSON_ARRAY, JSON_OBJECT

_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_target = click.argument("target")
_args = click.option("--args", type=JSON_ARRAY, help="With a task name: its arguments, as JSON.")
_kwargs = click.option("--kwargs", type=JSON_OBJECT, help="And its keyword arguments.")


def _run(name: str, **options: Any) -> None:
    from . import commands

    context = click.get_current_context()
    context.exit(int(commands.run(getattr(commands, name), context.obj.app, **options)))


@click.group()
def singleton() -> None:
    """Inspect and repair the locks of singleton tasks.

    Exit codes: 0 done, 1 refused or a fault found, 2 wrong usage or settings, 3 nothing found,
    4 Redis cannot be used.
    """


@singleton.command("list")
@click.option("--task", metavar="NAME", help="Only this task's jobs and locks.")
@_json
def list_all(**options: Any) -> None:
    """Show running, waiting and queued jobs, and held locks."""
    _run("list_all", **options)


@singleton.command()
@_target
@_args
@_kwargs
@_json
def why(**options: Any) -> None:
    """Say what TARGET is doing or waiting for.

    TARGET is a task id, a lock name, or a task name. With --args or --kwargs, a task name stands
    for one job, and without them for all of the task's jobs.
    """
    _run("why", **options)


@singleton.command()
@_target
@_args
@_kwargs
@click.option("--force", is_flag=True, help="Also from a live holder, which gets LockLost.")
@_json
def release(**options: Any) -> None:
    """Free a dead holder's locks, or a queued job's claim, and end a min_interval.

    TARGET is a task id, a lock name, or a task name with --args or --kwargs.
    """
    _run("release", **options)


@singleton.command()
@_target
@_args
@_kwargs
@_json
def cancel(**options: Any) -> None:
    """End a job wherever it is, or discard what waits for a task or a lock.

    TARGET is a task id, or a task name with --args or --kwargs, for one job. A task name alone or a
    lock name discards the calls that wait there, and lets running jobs go on.
    """
    _run("cancel", **options)


@singleton.command()
@_target
@click.option("--for", "duration", metavar="TIME", help="Resume after 90s, 15m, 1h or 2d, say.")
@_json
def pause(**options: Any) -> None:
    """Let running jobs finish, and make new ones wait.

    TARGET is a task name or a lock name.
    """
    _run("pause", **options)


@singleton.command()
@_target
@_json
def resume(**options: Any) -> None:
    """End the pause of TARGET, a task name or a lock name."""
    _run("resume", **options)


@singleton.command()
@click.option("--dry-run", is_flag=True, help="Change nothing.")
@_json
def sweep(**options: Any) -> None:
    """Delete keys that have lapsed, and repair TTLs."""
    _run("sweep", say=lambda line: click.echo(line, err=options["as_json"]), **options)


@singleton.command()
@_json
def doctor(**options: Any) -> None:
    """Check the server and the app's settings."""
    _run("doctor", **options)
