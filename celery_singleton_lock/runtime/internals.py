"""Every use of Celery's private names and worker state. ``tests/test_internals.py`` pins each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from celery import Celery, _state
from celery.app.task import Context


def is_decorated(cls: type) -> bool:
    return "_decorated" in vars(cls)


def dump_models(
    task: Any, args: Sequence[Any], kwargs: Mapping[str, Any], serializer: str
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """What ``apply_async`` makes of pydantic models, from Celery 5.7 on."""
    dump = getattr(task, "_dump_pydantic_arguments", None)
    return dump(args, kwargs) if dump and serializer != "pickle" else (args, kwargs)


def current_app() -> Celery:
    """The current app. A web server's threads have none, so there it is the only one defined."""
    app = _state.get_current_app()
    defined = [other for other in _state._get_active_apps() if other.main != "default"]
    return defined[0] if app.main == "default" and len(defined) == 1 else app


def context_of(request: Any) -> Context:
    """A worker's request as its task will see it."""
    return Context(request.request_dict, called_directly=False, **(request._payload[2] or {}))


def visit_revokes(visitor: Callable[[Celery, list[str]], None]) -> None:
    """Calls ``visitor`` with the ids in each revoke command, before the worker acts on them."""
    from celery.worker.control import Panel

    def visited(command: Callable[..., Any]) -> Callable[..., Any]:
        def handle(state: Any, **arguments: Any) -> Any:
            ids = arguments.get("task_id") or []
            visitor(state.app, [ids] if isinstance(ids, str) else list(ids))
            return command(state, **arguments)

        return handle

    for name in ("revoke", "terminate"):
        Panel.data[name] = visited(Panel.data[name])


class Pipeline:
    """The way from a worker's consumer to its pool."""

    def __init__(self, consumer: Any) -> None:
        from celery.worker import state

        self._consumer = consumer
        self._state = state
        self._to_pool: Callable[[Any], None] = consumer.on_task_request

    def divert(self, gate: Callable[[Any], bool]) -> None:
        """Shows ``gate`` each request that is due, and passes on those that it does not take."""
        self._consumer.on_task_request = lambda request: gate(request) or self._to_pool(request)

    def can_hold(self) -> bool:
        """Whether the prefetch limit can be raised. With quorum queues it cannot."""
        from celery.utils.quorum_queues import detect_quorum_queues

        consumer = self._consumer
        driver = consumer.connection.transport.driver_type
        adjustable = hasattr(consumer.qos, "increment_eventually")
        return adjustable and not detect_quorum_queues(consumer.app, driver)[0]

    def outlive_connection(self) -> None:
        """Celery 5.7 exits if a Redis broker goes away while a message is unacknowledged, as a
        held one is: it closes the channel after the transport has dropped its settings."""
        connection = self._consumer.connection
        transport, collect = connection.transport, connection.collect

        def collect_but_keep_settings(*args: Any, **kwargs: Any) -> None:
            collect(*args, **kwargs)
            transport.client = connection

        if transport.driver_type == "redis":
            connection.collect = collect_but_keep_settings

    def set_aside(self, request: Any) -> None:
        self._state.reserved_requests.discard(request)

    def widen(self) -> bool:
        """Lets one more message in. False if ``worker_eta_task_limit`` forbids it."""
        before: int = self._consumer.qos.value
        return not before or self._consumer.qos.increment_eventually() > before

    def narrow(self) -> None:
        self._consumer.qos.decrement_eventually()

    def forget(self, request: Any) -> None:
        self._state.task_ready(request)

    def in_pool(self, request: Any) -> bool:
        return request in self._state.reserved_requests or self.is_running(request)

    def is_flooded(self) -> bool:
        """Whether the pool has far more to do than the worker would ever have fetched."""
        return bool(0 < 2 * self._consumer.max_prefetch_count < len(self._state.reserved_requests))

    def is_stopping(self) -> bool:
        flags = (self._state.should_stop, self._state.should_terminate)
        return any(flag is not None and flag is not False for flag in flags)

    def is_running(self, request: Any) -> bool:
        return request in self._state.active_requests

    def running(self) -> list[Any]:
        return list(self._state.active_requests)

    def may_be_revoked(self, request: Any) -> bool:
        state = self._state
        return bool(request.expires or request.id in state.revoked or state.revoked_stamps)

    def hurry(self, request: Any) -> None:
        """Sends a request that has locks reserved ahead of those that wait for a prefork child.

        Each of those is overtaken once at most, so a busy lock cannot starve them.
        """
        self._state.task_reserved(request)
        request.singleton_hurried = True
        for callback in self._consumer.on_task_message:  # the autoscaler's
            callback(request)
        self._to_pool(request)
        queue = getattr(getattr(self._consumer.controller, "semaphore", None), "_waiting", None)
        if queue and queue[-1][1] == (request,):
            for place, (_, (ahead,), _) in enumerate(queue):
                if not getattr(ahead, "singleton_hurried", False):
                    ahead.singleton_hurried = True
                    queue.insert(place, queue.pop())
                    break
