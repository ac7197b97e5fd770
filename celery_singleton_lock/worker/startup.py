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
from ..runtime import green, report, threads
from ..store import Store, Unavailable, store_of
from ..store.scripts import script
from .main import inspection, sweeper
from .main.child_leases import ChildLeaseRenewer
from .main.request import SingletonRequest
from .main.step import SingletonStep, tasks_with_locks
from .patches import Patches, control, events, patches_of, pool, requests, shutdown, tasks
from .pool import hooks, workflows

if TYPE_CHECKING:
    from celery import Celery

_WORKFLOW_TASKS = f"{__package__}.pool.workflow_tasks"


def prepare_worker(sender: Any, **_: Any) -> None:
    """The receiver of ``worker_init``. It checks the app, and installs the worker's side.

    ``sender`` is Celery's ``WorkController``, which has not yet made its bootsteps. An app with no
    task that takes locks still gets ``SingletonWorkerStep``, since any task may call ``hold()``.
    """
    app = sender.app
    try:
        if tasks_with_locks(app):
            _check_server(store_of(app))
            app.steps["consumer"].add(SingletonStep)
        review.warn_of_ignored_input(app)
    except ConfigurationError as error:
        raise _refusal_to_start(error) from None
    app.steps["worker"].add(SingletonWorkerStep)
    signals.worker_shutdown.connect(_end_after_a_failed_start)
    hooks.install_for_deliveries()
    # A spawned child must register the workflow tasks before it builds its tracers, and Celery
    # imports these modules there. That also imports this package, which connects prepare_child.
    if _WORKFLOW_TASKS not in (modules := tuple(app.conf.include)):
        app.conf.update(include=(*modules, _WORKFLOW_TASKS))


def _refusal_to_start(cause: object) -> SystemExit:
    """Returns the exception that stops the worker with this message. It is a ``SystemExit``,
    because Celery only logs an ``Exception`` from a signal's receiver, and starts anyway."""
    return SystemExit(f"celery-singleton-lock: {cause}")


class SingletonWorkerStep(bootsteps.StartStopStep):
    """The bootstep for what lasts as long as the worker: patches, threads and Redis connections.

    ``SingletonStep`` is the consumer's bootstep, which Celery stops and starts again with each
    connection to the broker.
    """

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
        """Celery calls this when the pool is made but not started, before it makes the consumer. It
        applies the worker's patches, and under prefork starts ``ChildLeaseRenewer``, even for an
        app whose tasks only call ``hold()``."""
        patches, app = patches_of(worker), worker.app
        if self._store and tasks_with_locks(app):
            self._prepare_for_singletons(worker, patches, self._store)
        patches.apply(tasks.before_task_is_replaced, workflows.pass_on_stamps)
        if self._store:
            patches.apply(tasks.before_chord_fails, workflows.end_chord_if_cancelled)
        patches.apply(shutdown.after_worker_stops, worker, self.end)
        if self._store and pool.kind_of(worker.pool) == "prefork":
            self._renewer = worker.singleton_renewer = ChildLeaseRenewer(
                self._store, lambda: self.has_ended
            )
            prepare = partial(_give_child_its_setup, app, self._renewer)
            patches.apply(pool.see_new_children, worker.pool, prepare)

    def _prepare_for_singletons(self, worker: Any, patches: Patches, store: Store) -> None:
        """Applies the patches and starts the sweeper that only an app with tasks that take locks
        needs. A patch that fails puts the worker on the plain path. Only a pool that runs a body
        outside its request's thread keeps the worker from starting."""
        app = worker.app
        if threads.log_errors(partial(tasks.runs_bodies_apart_from_requests, app)):
            raise _refusal_to_start(
                "this worker runs each task's body in another thread than its request, as "
                "celery-aio-pool does, so a SingletonTask cannot take its locks here. Use one of "
                "Celery's own pools, or make these ordinary tasks that call hold(): "
                + ", ".join(sorted(tasks_with_locks(app)))
            )
        singletons = [app.tasks[name] for name in tasks_with_locks(app)]
        patches.apply(pool.check_pool_class, worker.pool)
        patches.apply(requests.check_request_class, singletons, SingletonRequest)
        patches.apply(requests.check_retry_state, app)
        patches.apply(events.check_events)
        patches.apply(control.intercept_revokes, _note_revoke)
        patches.apply(control.show_waiting_jobs, inspection.extend_celerys_commands)
        if pool.kind_of(worker.pool) == "prefork":
            patches.apply(pool.remember_sent_jobs, worker.pool, _is_singleton_request)
        sweeper.start(store, lambda: self.has_ended)
        # Putting these scripts together takes longer than many a job. Forked children inherit them,
        # which matters most where ``worker_max_tasks_per_child`` is low.
        for name in ("deliver", "mark_closing", "finish"):
            script(name)

    def start(self, worker: Any) -> None:
        """Celery calls this once, after it has started the pool. It logs the one warning that lists
        the patches which have failed so far."""
        patches_of(worker).warn_of_failures()
        # Usually the first lease starts the heartbeat, so a process that runs only ordinary tasks
        # has no such thread. Under gevent and eventlet the heartbeat also starts a greenlet, which
        # has to live in the worker's own thread, and the first lease might be taken in another.
        if self._store and green.library():
            heartbeat.start()

    def end(self) -> None:
        """Releases the locks of dead children, ends the threads, and closes the connections.

        It is called from ``Blueprint.on_stopped``, once the pool and the consumer have stopped, or
        else by ``_end_after_a_failed_start``. It frees no lock of a body that is still running.
        Threads that all of a process's workers share, such as the heartbeat, end only when they
        have no work left.
        """
        if self.has_ended:
            return
        if self._renewer:
            threads.log_errors(self._renewer.release_dead)
        self.has_ended = True
        threads.end_idle_threads()
        if self._store:
            threads.log_errors(self._store.close)


def _end_after_a_failed_start(sender: Any, **_: Any) -> None:
    """A ``worker_shutdown`` receiver. If a worker stops before it has fully started, Celery skips
    ``Blueprint.on_stopped``, which ends the step in every other case."""
    step = getattr(sender, "singleton_step", None)
    if step and sender.blueprint.state == bootsteps.TERMINATE:
        step.end()


def _is_singleton_request(request: object) -> bool:
    """Picks the jobs that the prefork pool must not forget when the broker connection is lost. An
    ordinary task's job is not one, even if it calls ``hold()``."""
    return isinstance(request, SingletonRequest)


class _ChildSetup(NamedTuple):
    """What a prefork child gets from its parent. For a spawned child it is pickled."""

    app: Celery
    table: SharedLeaseTable
    #: The epoch that the parent last saw. With it, a new child that finds Redis empty knows that
    #: Redis has lost its data, and is not simply new.
    epoch: bytes


def _give_child_its_setup(app: Celery, renewer: ChildLeaseRenewer, child: Any) -> None:
    """Runs in the parent before each child starts. ``child`` is billiard's process object. The
    setup travels as an attribute of that object, and ``prepare_child`` takes it in the child."""
    epoch = store_of(app).server.epoch
    child.singleton_setup = _ChildSetup(app, renewer.add_child(child), epoch)


def prepare_child(**_: Any) -> None:
    """The receiver of ``worker_process_init``, which a prefork child sends as it starts.

    A spawned child has none of what its parent installed, so that is done again. The solo pool
    sends this signal too, in the main process, where there is no ``_ChildSetup``.
    """
    hooks.install_for_deliveries()
    Patches().apply(tasks.before_task_is_replaced, workflows.pass_on_stamps)
    if setup := vars(current_process()).pop("singleton_setup", None):
        Patches().apply(tasks.before_chord_fails, workflows.end_chord_if_cancelled)
        heartbeat.use_table(setup.table.open_for_writing())
        # ``ChildLeaseRenewer`` asks Redis whether this child's job is cancelled, and signals it.
        current_process().singleton_has_polling_parent = True
        server = store_of(setup.app).server
        server.epoch = server.epoch or setup.epoch


def _check_server(store: Store) -> None:
    """Raises ``ConfigurationError`` if Redis may evict locks, and warns if it cannot be asked that.

    It also reads the epoch, which children inherit. The worker starts even if Redis is down. If
    ``sweeper.py`` finds such a policy later, it only logs an error.
    """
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


def _note_revoke(consumer: Any, task_ids: list[Any], stamps: dict[str, Any]) -> None:
    """Notes revoked ids and stamps in Redis, so that no call joins those jobs, and has the worker's
    waiters checked at the next tick. It runs on Celery's loop, before Celery acts on the command
    ``revoke``, ``terminate`` or ``revoke_by_stamped_headers``. So it waits only briefly for Redis,
    and the write is sent later if that fails. It stops no job."""

    def note() -> None:
        names = [*map(text_of, task_ids), *stamp_names(stamps)]
        if watcher := getattr(consumer, "singleton_watcher", None):
            watcher.on_revoke(names)
        elif tasks_with_locks(consumer.app):  # An essential patch failed, so the step is off.
            heartbeat.retry_later(store_of(consumer.app), partial(Store.revoke, names=names))

    threads.log_errors(note)
