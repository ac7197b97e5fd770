"""What a worker does as it starts, connects and stops."""

from __future__ import annotations

import logging
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from celery import bootsteps, signals

from ..errors import ConfigurationError
from ..locking import heartbeat
from ..runtime import internals, report
from ..store import Store, Unavailable, store_of
from . import sweeper
from .cover import Cover
from .line import Line
from .request import WatchedRequest

if TYPE_CHECKING:
    from celery import Celery

    from ..config.options import Options


def _guarded(app: Celery) -> list[Options]:
    options = (getattr(task, "singleton_options", None) for task in app.tasks.values())
    return [each for each in options if each and each.guarded]


@signals.worker_init.connect  # type: ignore[untyped-decorator]
def _prepare(sender: Any, **_: Any) -> None:
    app = sender.app
    try:
        if not _guarded(app):
            return
        _check_server(store_of(app))
    except ConfigurationError as error:  # Celery would log any Exception here, and start anyway.
        raise SystemExit(f"celery-singleton-lock: {error}") from None
    app.steps["consumer"].add(SingletonStep)
    _hear_revokes()


@signals.worker_process_init.connect  # type: ignore[untyped-decorator]
@signals.worker_ready.connect  # type: ignore[untyped-decorator]
def _start_heartbeat(**_: Any) -> None:
    heartbeat.start()


def _check_server(store: Store) -> None:
    """Also reads the epoch, which children inherit. A server that is down is no reason to stop."""
    with suppress(Unavailable):
        store.link.greet()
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
    def note(app: Celery, task_ids: list[str]) -> None:
        with suppress(Unavailable):
            store_of(app).revoke(task_ids)

    internals.visit_revokes(note)


class SingletonStep(bootsteps.StartStopStep):
    """Starts with each connection to the broker, and stops with it."""

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **kwargs: Any) -> None:
        super().__init__(consumer, **kwargs)
        self._store = store_of(consumer.app)
        self._pipeline = internals.Pipeline(consumer)
        self._pipeline.divert(self._admit)
        self._line: Line | None = None
        self._cover: Cover | None = None
        self._stranded: list[WatchedRequest] = []
        sweeper.start(self._store)

    def _admit(self, request: Any) -> bool:
        if not isinstance(request, WatchedRequest):
            return False
        request.cover = self._cover
        return bool(self._line and self._line.admit(request))

    def start(self, consumer: Any) -> None:
        from celery.concurrency.prefork import TaskPool as Prefork

        if isinstance(consumer.pool, Prefork) and not self._cover:
            self._cover = Cover(self._store, self._pipeline)
            signals.worker_shutdown.connect(self._last_look)
        if self._pipeline.can_hold():
            self._pipeline.outlive_connection()
            patience = min(self._store.settings.ttl, *(o.ttl for o in _guarded(consumer.app)))
            self._line = Line(self._store, consumer, self._pipeline, patience)
        # Only an AMQP broker is sure to give back at once what the last connection held. Another
        # may take an hour, or have lost it. If it does come back, it is dropped as a copy.
        if consumer.connection.transport.driver_type == "amqp":
            self._stranded = []
        self._stranded = [request for request in self._stranded if not request.send_back()]

    def stop(self, consumer: Any) -> None:
        if self._line:
            self._stranded += self._line.close()
            self._line = None
        for request in self._pipeline.running():
            if isinstance(request, WatchedRequest) and not request.acknowledged:
                request.mark(copied=True)

    shutdown = stop

    def _last_look(self, **_: Any) -> None:
        if self._cover:
            self._cover.release_dead()
