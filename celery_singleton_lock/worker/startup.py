"""What a worker and its prefork children do as they start, and what is undone at its end."""

from __future__ import annotations

import logging
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from billiard.process import current_process
from celery import bootsteps, signals

from ..config import review
from ..config.headers import stamp_names
from ..errors import ConfigurationError
from ..locking import heartbeat
from ..locking.lease_table import SharedLeaseTable
from ..merging.header import text_of
from ..runtime import report, threads
from ..store import Store, Unavailable, store_of
from .main import inspection, sweeper
from .main.child_leases import ChildLeaseRenewer
from .main.request import WatchedRequest
from .main.step import SingletonStep, guarded_tasks
from .patches import Patches, control, patches_of, pool, requests, shutdown, tasks
from .pool import workflows

if TYPE_CHECKING:
    from celery import Celery


@signals.worker_init.connect  # type: ignore[untyped-decorator]
def _add_steps(sender: Any, **_: Any) -> None:
    app = sender.app
    try:
        if guarded_tasks(app):
            _check_server(store_of(app))
            app.steps["consumer"].add(SingletonStep)
        review.warn_of_ignored_input(app)
    except ConfigurationError as error:
        raise _refusal(error) from None
    app.steps["worker"].add(SingletonWorkerStep)


def _refusal(cause: object) -> SystemExit:
    """In a signal's receiver, Celery would log any ``Exception`` and start anyway."""
    return SystemExit(f"celery-singleton-lock: {cause}")


class SingletonWorkerStep(bootsteps.StartStopStep):
    """What lasts as long as the worker. ``SingletonStep`` has what lasts for one connection."""

    requires = ("celery.worker.components:Pool",)

    def __init__(self, worker: Any, **kwargs: Any) -> None:
        super().__init__(worker, **kwargs)
        worker.singleton_step = self
        self.has_ended = False
        self._renewer: ChildLeaseRenewer | None = None
        self._store: Store | None = None
        with suppress(ConfigurationError):  # Any task may call hold(), if the app has a Redis.
            self._store = store_of(worker.app)

    def create(self, worker: Any) -> None:
        """The pool has been made but not started, and the consumer is made next."""
        patches, app = patches_of(worker), worker.app
        if self._store and guarded_tasks(app):
            self._prepare_for_singletons(worker, patches, self._store)
        patches.apply(tasks.keep_stamps_across_replace, workflows.keep_guests_across_replace)
        patches.apply(shutdown.after_worker_stops, worker, self.end)
        if self._store and pool.kind_of(worker.pool) == "prefork":
            self._renewer = worker.singleton_renewer = ChildLeaseRenewer(
                self._store, lambda: self.has_ended
            )
            patches.apply(pool.see_new_children, worker.pool, partial(_endow, app, self._renewer))

    def _prepare_for_singletons(self, worker: Any, patches: Patches, store: Store) -> None:
        app = worker.app
        if threads.log_errors(partial(tasks.runs_bodies_apart_from_requests, app)):
            raise _refusal(
                "this worker runs each task's body in another thread than its request, as "
                "celery-aio-pool does, so a SingletonTask cannot take its locks here. Use one of "
                "Celery's own pools, or make these ordinary tasks that call hold(): "
                + ", ".join(sorted(guarded_tasks(app)))
            )
        singletons = [app.tasks[name] for name in guarded_tasks(app)]
        patches.apply(pool.check_pool_class, worker.pool)
        patches.apply(requests.check_request_class, singletons, WatchedRequest)
        patches.apply(requests.check_events)
        patches.apply(control.hear_revokes, _hear_revoke)
        patches.apply(control.show_waiting_jobs, inspection.extend_celerys_commands)
        if pool.kind_of(worker.pool) == "prefork":
            patches.apply(pool.remember_sent_jobs, worker.pool, _is_watched)
        sweeper.start(store, lambda: self.has_ended)

    def start(self, worker: Any) -> None:
        patches_of(worker).warn_of_failures()
        # Elsewhere the first lease starts the heartbeat, so that a process which runs only ordinary
        # tasks has no thread of it. Here it needs a greenlet in the worker's own thread.
        if self._store and threads.green():
            heartbeat.start()

    def end(self) -> None:
        """The pool and the consumer have stopped."""
        if self.has_ended:
            return
        if self._renewer:
            threads.log_errors(self._renewer.release_dead)
        self.has_ended = True
        threads.wind_down()
        if self._store:
            threads.log_errors(self._store.close)


@signals.worker_shutdown.connect  # type: ignore[untyped-decorator]
def _end_after_a_failed_start(sender: Any, **_: Any) -> None:
    """Celery stops no step of a worker that has not fully started."""
    step = getattr(sender, "singleton_step", None)
    if step and sender.blueprint.state == bootsteps.TERMINATE:
        step.end()


def _is_watched(request: object) -> bool:
    return isinstance(request, WatchedRequest)


class _Inheritance(NamedTuple):
    """What a prefork child gets from its parent. For a spawned child it is pickled."""

    app: Celery
    table: SharedLeaseTable
    #: By this, a new child knows an empty Redis for one that has forgotten its locks.
    epoch: bytes


def _endow(app: Celery, cover: ChildLeaseRenewer, child: Any) -> None:
    epoch = store_of(app).server.epoch
    child.singleton_inheritance = _Inheritance(app, cover.add_child(child), epoch)


@signals.worker_process_init.connect  # type: ignore[untyped-decorator]
def _start_child(**_: Any) -> None:
    """A spawned child has none of what its parent set up. The solo pool sends this signal too."""
    Patches().apply(tasks.keep_stamps_across_replace, workflows.keep_guests_across_replace)
    if inherited := vars(current_process()).pop("singleton_inheritance", None):
        heartbeat.show_in(inherited.table.open_for_writing())
        server = store_of(inherited.app).server
        server.epoch = server.epoch or inherited.epoch


def _check_server(store: Store) -> None:
    """Also reads the epoch, which children inherit. A server that is down is no reason to stop."""
    with suppress(Unavailable):
        store.pool.read_epoch()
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


def _hear_revoke(consumer: Any, task_ids: list[Any], stamps: dict[str, Any]) -> None:
    def hear() -> None:
        names = [*map(text_of, task_ids), *stamp_names(stamps)]
        if step := getattr(consumer, "singleton_watcher", None):
            step.hear_revoke(names)
        elif guarded_tasks(consumer.app):  # An essential patch has not taken hold.
            heartbeat.retry_later(store_of(consumer.app), partial(Store.revoke, names=names))

    threads.log_errors(hear)
