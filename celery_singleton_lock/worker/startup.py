"""What a worker does as it starts."""

from __future__ import annotations

import logging
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from celery import signals
from celery.concurrency import get_implementation

from ..config.headers import stamp_names
from ..errors import ConfigurationError
from ..locking import heartbeat
from ..merging.header import text_of
from ..runtime import report, threads
from ..store import Store, Unavailable, store_of
from . import pipeline, sweeper, workflows
from .cover import Cover
from .step import SingletonStep, guarded_tasks

if TYPE_CHECKING:
    from celery import Celery

#: The workers of this process. Only tests have more than one.
_workers: list[Any] = []


@signals.worker_init.connect  # type: ignore[untyped-decorator]
def _prepare(sender: Any, **_: Any) -> None:
    from celery.concurrency.prefork import TaskPool as Prefork

    app = sender.app
    try:
        if guarded_tasks(app):
            _check_server(store_of(app))
            app.steps["consumer"].add(SingletonStep)
            sweeper.start(store_of(app))
            _hear_revokes()
    except ConfigurationError as error:  # Celery would log any Exception here, and start anyway.
        raise SystemExit(f"celery-singleton-lock: {error}") from None
    _workers.append(sender)
    workflows.keep_guests_across_replace()
    if issubclass(get_implementation(sender.pool_cls), Prefork):
        with suppress(ConfigurationError):  # Any task may call hold(), if the app has a Redis.
            sender.singleton_cover = Cover(store_of(app))


@signals.worker_process_init.connect  # type: ignore[untyped-decorator]
@signals.worker_ready.connect  # type: ignore[untyped-decorator]
def _start_heartbeat(**_: Any) -> None:
    cover = getattr(_workers[-1], "singleton_cover", None) if _workers else None
    heartbeat.start(cover and cover.board_of_this_child())


@signals.worker_shutdown.connect  # type: ignore[untyped-decorator]
def _release_for_dead_children(sender: Any, **_: Any) -> None:
    if cover := getattr(sender, "singleton_cover", None):
        cover.release_dead()


def _check_server(store: Store) -> None:
    """Also reads the epoch, which children inherit. A server that is down is no reason to stop."""
    with suppress(Unavailable):
        store.pool.greet()
        if not store.server.info:
            message = (
                "Redis bars INFO, so a failover or an eviction policy goes unseen. Allow +info."
            )
            report.log(logging.WARNING, "no_info", message)
    if (policy := store.server.evicts_locks()) and not store.settings.allow_eviction:
        raise ConfigurationError(
            f"Redis has maxmemory-policy {policy}, and may evict a lock while its job runs. "
            "Set that to noeviction or a volatile-* policy, or point singleton_lock_url at another "
            "server. To accept the risk, set singleton_lock_allow_eviction = True."
        )


@cache
def _hear_revokes() -> None:
    def note(app: Celery, task_ids: list[Any], stamps: dict[str, Any]) -> None:
        for worker in _workers:
            if (step := getattr(worker.consumer, "singleton_watcher", None)) and step.line:
                step.line.loop.soon(step.line.hear_revoke)
        with suppress(Unavailable):
            store_of(app).revoke([*map(text_of, task_ids), *stamp_names(stamps)])

    pipeline.visit_revokes(lambda *heard: threads.survive(lambda: note(*heard)))
