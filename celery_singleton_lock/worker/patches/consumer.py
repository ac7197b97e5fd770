"""The way from Celery's consumer to its pool, and the queue in front of a prefork pool."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from kombu.asynchronous.semaphore import LaxBoundedSemaphore

from ...patches.checks import Changed, expect_attributes, expect_module_to_use, replace
from . import patch, patches_of
from .worker_state import Request, WorkerState, check_worker_state


@patch("Consumer.on_task_request", essential=True)
def intercept_requests(consumer: Any, receive: Callable[[Request], None]) -> None:
    """A job that waits for a lock must take no pool slot, and Celery has no hook between a request
    falling due and the pool. So ``receive`` gets each request in the pool's place.

    If Celery changes it: a job waits for its locks in its pool slot.
    """
    expect_module_to_use("celery.worker.strategy", "on_task_request")
    replace(consumer, "on_task_request", lambda _: receive)


@patch("the pool's queue")
def check_pool_queue(semaphore: Any) -> None:
    """Requests wait for a prefork child in the private ``_waiting`` of the worker's semaphore.
    ``PoolSubmitter`` puts a job that has waited for its locks ahead of later arrivals there, and
    takes it out again if an idle worker can start it sooner.

    If kombu changes it: the queue is left alone, and the worker takes the plain path.
    """
    expect_attributes(semaphore, "_waiting")
    sample = LaxBoundedSemaphore(0)
    sample.acquire(print, "request")
    if getattr(sample, "_waiting", None) != deque([(print, ("request",), {})]):
        raise Changed("its entries have another form")


class PoolSubmitter:
    """Every request of the worker, of any task, reaches the pool through here."""

    def __init__(self, consumer: Any) -> None:
        self._consumer, self._state = consumer, WorkerState(consumer)
        #: Celery's own function. If it is missing, ``intercept_with`` fails and nothing calls this.
        self._to_pool: Any = getattr(consumer, "on_task_request", None)
        self._patches = patches = patches_of(consumer.controller)
        patches.apply(check_worker_state, consumer)
        #: Whether requests wait for the pool in a queue from which ``take_out`` can remove them.
        #: Other pools take a request at once, and never return it.
        self.has_queue = False
        if patches.can_watch_requests and self._uses_semaphore():
            patches.apply(check_pool_queue, consumer.controller.semaphore)
            self.has_queue = patches.can_hold_messages

    def intercept_with(self, intercept: Callable[[Request], bool]) -> None:
        """Shows ``intercept`` each request once its countdown and its ``rate_limit`` let it start.
        The request goes on to the pool unless ``intercept`` returns true."""
        numbers = itertools.count()

        def receive(request: Request) -> None:
            """Numbers every request, an ordinary task's too, for ``submit`` to compare."""
            request.singleton_arrival = next(numbers)
            if not intercept(request):
                self._to_pool(request)

        if self._patches.can_watch_requests:
            self._patches.apply(intercept_requests, self._consumer, receive)

    def around_jobs(self, context: Callable[[], AbstractContextManager[None]]) -> None:
        """Enters a context while each request is given to the pool. The solo pool runs the whole
        job in that call. It is used only for that pool, by ``SoloPoolThread``."""
        to_pool = self._to_pool

        def to_pool_within(request: Request) -> None:
            with context():
                to_pool(request)

        self._to_pool = to_pool_within

    def submit(self, request: Request) -> None:
        """Sends an intercepted request to the pool, ahead of later arrivals that wait for a child.
        It is a waiter whose turn has come, or one that ``Watcher`` has ask for its locks again.

        Without the library it would have run before those too. Each of them is overtaken at most
        once, so that a long line whose turn has come does not keep other tasks from the pool. Call
        this with no mutex held, because the solo pool runs the whole job in here.
        """
        self._state.reserve(request)
        request.singleton_may_not_be_passed = True
        for callback in self._consumer.on_task_message:  # The autoscaler grows the pool in these.
            callback(request)
        self._to_pool(request)
        if (queue := self._queue()) and queue[-1][1] == (request,):
            for place, (_, (other,), _) in enumerate(queue):
                came_later = getattr(other, "singleton_arrival", 0) > request.singleton_arrival
                if came_later and not getattr(other, "singleton_may_not_be_passed", False):
                    other.singleton_may_not_be_passed = True
                    queue.insert(place, queue.pop())
                    break

    def queued(self) -> list[Request]:
        """The requests, of any task, that wait for a prefork child, in the order in which they will
        get one. It is empty unless ``has_queue``. ``ReadyJobs`` picks out those that came through a
        line, which it can still give back: mostly for an idle worker, and else when the line
        closes."""
        return [request for _, (request,), _ in self._queue() or ()]

    def take_out(self, request: Request) -> None:
        """Removes one of ``queued()``, so that the pool never runs it. Celery still counts it as
        reserved, and its message is still held: ``Mover`` sees to both."""
        if queue := self._queue():
            queue.remove(next(entry for entry in queue if entry[1] == (request,)))

    def _uses_semaphore(self) -> bool:
        """Whether requests wait in the worker's semaphore, as under prefork with an event loop."""
        consumer = self._consumer
        return bool(
            consumer.hub and consumer.controller.pool_putlocks and consumer.pool.uses_semaphore
        )

    def _queue(self) -> deque[Any] | None:
        """Each entry is a call that waits: a function, its arguments (the request), keywords."""
        return self._consumer.controller.semaphore._waiting if self.has_queue else None
