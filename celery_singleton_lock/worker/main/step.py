"""The bootstep that makes the main process's parts, and starts and stops them with each connection
to the broker.

A shutdown, as in a deploy, goes in this order:

1. ``_stop_early``, only in a soft shutdown or under gevent and eventlet, where Celery is slow to
   call ``stop``. It does the waiters' part of the next step ahead of time.
2. ``stop``. The waiters leave their lines, and Redis keeps their ticket numbers. The worker stops
   fetching, and gives back every message whose job is not running. Whichever worker gets a
   waiter's message next asks Redis, and is given the old number.
3. The drain. Celery waits for the running jobs in a warm shutdown, and stops them in a cold one.
   Its loop has ended, so a thread ticks in its place, and each ack is sent as its job ends.
4. ``shutdown``. Dead children's locks are released, the messages of stopped jobs are given
   back, the last markers are deleted, and the connections are closed.
5. ``SingletonWorkerStep.end``, in ``startup.py``, ends the threads that last as long as the worker.

When the connection to the broker is lost, Celery calls only ``stop``, and then ``start`` again.
"""

from __future__ import annotations

import logging
import time
from functools import partial
from typing import Any

from celery import bootsteps

from ...runtime import green, report, threads
from ...store import store_of
from ...store.loop_store import LoopStore
from ..brokers import Broker, broker_of
from ..patches import patches_of
from ..patches.consumer import PoolSubmitter
from ..patches.mutexes import check_mutexes, is_held_by_this_thread
from ..patches.requests import check_message_class, task_name_of
from ..patches.shutdown import before_soft_shutdown, delay_soft_shutdown_while
from ..patches.worker_state import WorkerState
from ..pool import workflows
from .cancel_checker import CancelChecker
from .child_leases import ChildLeaseRenewer
from .line import Line
from .markers import MarkerCleanup
from .mover import Mover
from .request import SingletonRequest
from .running_jobs import RunningJobs
from .solo_pool import SoloPoolThread
from .waiter_table import WaiterTable
from .watcher import Watcher, logging_errors

#: Seconds between ticks during the drain.
_DRAIN_TICK = 0.2


def tasks_with_locks(app: Any) -> dict[str, Any]:
    """The options of each task that takes locks, by its name. A task under "allow" with no named
    lock is not one, nor is one that only calls ``hold()``."""
    found = {name: getattr(task, "singleton_options", None) for name, task in app.tasks.items()}
    return {name: options for name, options in found.items() if options and options.takes_locks}


class SingletonStep(bootsteps.StartStopStep):
    """The consumer's bootstep, which Celery stops and starts again with each connection to the
    broker. The line, its ``Mover`` and the ``CancelChecker`` are made anew each time. The broker's
    class, the store, the running jobs and the ``Watcher`` last as long as the worker."""

    # Control and Gossip come first, so that under a RabbitMQ limit on the number of queues it is a
    # holding queue that is refused, and not one of theirs.
    requires = (
        "celery.worker.consumer.tasks:Tasks",
        "celery.worker.consumer.control:Control",
        "celery.worker.consumer.gossip:Gossip",
    )

    def __init__(self, consumer: Any, **kwargs: Any) -> None:
        super().__init__(consumer, **kwargs)
        worker, patches = consumer.controller, patches_of(consumer.controller)
        self._consumer, self._tasks = consumer, tasks_with_locks(consumer.app)
        self._store = store = LoopStore(store_of(consumer.app))
        self._celery, self._pool = WorkerState(consumer), PoolSubmitter(consumer)
        self._pool.intercept_with(self._intercept)
        self.enabled = patches.can_watch_requests
        if not self.enabled:  # Celery then never starts this step.
            return
        patches.apply(before_soft_shutdown, worker, self._stop_early)
        patches.apply(check_mutexes)
        patches.apply(check_message_class)
        if patches.can_hold_messages:
            # The app's ``lock_ttl`` is how long this worker may be silent before others requeue its
            # messages. A task's own ``lock_ttl`` applies only to the locks of its running jobs.
            self._broker = broker_of(
                consumer,
                self._should_hold,
                lease=store.settings.ttl,
                on_recovered=_report_dead_worker,
            )
        else:
            self._broker = Broker(consumer, self._should_hold)
        prefetches = consumer.prefetch_multiplier != 1
        self._running = RunningJobs(store, self._broker, prefetches=prefetches)
        self._markers = MarkerCleanup(store, self._broker)
        self._children: ChildLeaseRenewer | None = getattr(worker, "singleton_renewer", None)
        self._watcher = Watcher(consumer, store, self._broker, self._pool, self._children)
        self._has_started = self._has_drain_thread = False
        consumer.singleton_watcher = self._watcher

    def _intercept(self, request: Any) -> bool:
        """Gets every request that falls due, of any task. True keeps it from the pool: see
        ``Watcher.intercept``. If an essential patch has failed, every request goes on."""
        return self.enabled and self._watcher.intercept(request)

    def _should_hold(self, message: Any) -> bool:
        """Whether a message is of a task that takes locks, or that ends a job's workflow. The
        broker asks this of each delivery, before Celery sees it. Only tasks that were registered
        when the worker started count."""
        try:
            name = task_name_of(message, self._consumer)
            return name in self._tasks or name in workflows.TASKS
        except Exception:  # Celery deals with a message that cannot be read.
            return False

    # While there is a connection

    def start(self, consumer: Any) -> None:
        """Celery calls this for each new connection to the broker."""
        if not self._has_started:  # The pool did not exist yet when this step was made.
            self._has_started = True
            self._store.start()
            worker = consumer.controller
            patches_of(worker).apply(delay_soft_shutdown_while, worker, self._is_in_a_change)
            if self._celery.is_solo():
                self._pool.around_jobs(
                    SoloPoolThread(self._tick_during_solo_job, self._broker.resume).during_a_job
                )
        self._broker.start()
        line = Line(self._store, consumer, self._broker, self._pool, self._make_mover)
        self._watcher.mover, self._watcher.line = line.mover, line
        self._watcher.cancel_checker = CancelChecker(
            self._store, consumer, self._broker, self._pool, line.loop
        )
        line.loop.start(line.wake, partial(self._tick, line))

    def _make_mover(self, waiters: WaiterTable) -> Mover:
        """``Line`` calls this once it has made the new connection's ``WaiterTable``. The ``Mover``
        shares the running jobs and the markers with those of earlier connections."""
        store, broker, celery, pool = self._store, self._broker, self._celery, self._pool
        return Mover(store, broker, celery, pool, waiters, self._running, self._markers)

    def _tick(self, line: Line) -> None:
        """The loop's regular tick, for running jobs' messages, markers, withheld "task-started"
        events and the line. Under gevent and eventlet it gives back the waiters instead, once a
        shutdown has begun."""
        # Under gevent and eventlet, Celery notices a shutdown only when its read from the broker
        # times out. The waiters would be held up for those seconds.
        if self._celery.is_stopping() and green.library():
            self._stop_early()
            return
        threads.log_errors(self._tick_messages)
        self._announce_starts()
        line.tick()

    def _tick_messages(self) -> None:
        """The part of a tick that must go on while Celery's loop does not run. The drain's thread
        and the solo pool's thread call it too. It frees running jobs' prefetch slots, acknowledges
        or copies their messages where the broker needs that, and deletes markers."""
        self._running.tick()
        self._markers.tick()

    def _tick_during_solo_job(self) -> None:
        """A thread calls this while a long job of the solo pool blocks the loop. It sends the
        broker's heartbeat, does ``_tick_messages``, and gives waiters back for idle workers. No
        waiter asks for its locks meanwhile."""
        if line := self._watcher.line:
            # The waiters' mutex comes before the broker's: see ``WaiterTable.mutex``.
            with line.waiters.mutex, self._broker.acting_as_loop():
                self._tick_messages()
                line.leave_waiters_to_idle_workers()

    @logging_errors
    def _announce_starts(self) -> None:
        """Sends the withheld "task-started" of the running jobs that have their locks. It is called
        at each tick of the loop and as the line closes, but not during the drain."""
        self._watcher.leases.announce_starts(self._running.requests())

    # The end of a connection, and of the worker

    @logging_errors
    def _stop_early(self) -> None:
        """Gives back the waiters as soon as a shutdown begins. Celery calls ``stop`` only after a
        soft shutdown's pause, and their lines would stand still for all that time. Under gevent and
        eventlet ``_tick`` calls this too. It also stops fetching, and starts the drain's thread.

        This can run in a signal handler. ``delay_soft_shutdown_while`` keeps that out of a change
        to the line or to the broker. If it has interrupted one all the same, this leaves everything
        to ``stop``.
        """
        if self._watcher.line and not self._is_in_a_change():
            self._broker.pause()
            self._broker.give_back(self._close_line() or ())
            self._start_drain_thread()

    def _is_in_a_change(self) -> bool:
        """Whether the calling thread holds the waiters' mutex or the broker's."""
        line = self._watcher.line
        return bool(line and is_held_by_this_thread(line.waiters.mutex)) or self._broker.is_in_use()

    @logging_errors
    def stop(self, consumer: Any) -> None:
        """Celery calls this when the connection is lost, and at a shutdown before the drain.
        ``shutdown`` calls it again. It gives back every held message whose job is not running, and
        stops no job."""
        self._close_line()
        # ``Broker.stop`` keeps the messages of these jobs, and gives back all other held ones in
        # the order of their arrival: the waiters', and those that were prefetched or wait for a
        # countdown.
        active = self._celery.active_requests()
        self._broker.stop([each.message for each in active if isinstance(each, SingletonRequest)])
        if consumer.blueprint.state == bootsteps.RUN:  # The worker goes on, with a new connection.
            self._markers.keep_unconfirmed()
            self._running.block_redeliveries()
        else:
            self._start_drain_thread()

    @logging_errors
    def _close_line(self) -> list[Any]:
        """Takes the waiters out of their lines, and returns their messages in line order, still
        held. Only ``_stop_early`` uses that list. A second call finds no line, and returns an empty
        list."""
        line, self._watcher.line = self._watcher.line, None
        self._announce_starts()
        messages = line.close() if line else []
        if line:
            self._watcher.cancel_checker.close()
        if messages and self._celery.is_stopping():
            # Redis must have saved their ticket numbers before other workers get the messages.
            self._store.wait_until_ready()
        return messages

    def _start_drain_thread(self) -> None:
        """Starts one thread that calls ``_tick_messages`` until ``shutdown``, if any job is
        running. Celery's loop has ended, and a job may run on for longer than the broker lets its
        message be held."""

        def tick_until_shutdown() -> None:
            while not self._running.is_closed:
                threads.log_errors(self._tick_messages)
                time.sleep(_DRAIN_TICK)

        if self._running.requests() and not self._has_drain_thread:
            self._has_drain_thread = True
            threads.start(tick_until_shutdown, "drain")

    @logging_errors
    def shutdown(self, consumer: Any) -> None:
        """Celery calls this once, after the drain. It frees dead children's locks, gives back the
        messages that are still held, deletes the last markers, and closes the loop's store."""
        self.stop(consumer)
        if self._children:
            self._children.release_dead()
        self._markers.ask_for_confirmation()
        self._broker.close()  # This waits for that confirmation.
        self._running.is_closed = True
        self._markers.delete_confirmed()
        self._store.close()


def _report_dead_worker(name: str, count: int) -> None:
    """The Redis broker's class calls this after it has requeued the messages of a worker that was
    silent for a lease. RabbitMQ requeues them itself, so nothing is logged there."""
    message = "The worker %s has died. Its %d messages are back in their queues."
    report.log(logging.WARNING, "given_back", message, name, count)
