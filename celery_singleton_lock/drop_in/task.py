"""What ``QueueOnce`` and ``Singleton`` have in common."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from inspect import Parameter
from typing import TYPE_CHECKING, Any, NoReturn

import redis
from celery import Task
from celery.exceptions import SoftTimeLimitExceeded

from ..config import settings
from ..config.parameters import signature_of
from ..errors import ConfigurationError
from ..merging.header import header_of, text_of
from ..runtime import report
from ..store import fake_stores
from . import main_process
from .key_lease import OUTAGES, KeyLease

if TYPE_CHECKING:
    from celery import Celery
    from celery.app.task import Context

#: A message header: the task id, and the key that the caller has set for it. A worker cannot always
#: work that key out again, as JSON turns a tuple into a list, and a retry may change the arguments.
KEY_HEADER = "singleton_key"
#: A longer key gets no header, because RabbitMQ refuses a message whose headers are too large.
_LONGEST_KEY = 1024


class DropInTask(Task):
    """An ordinary task whose key decides which calls are duplicates."""

    def singleton_key_of(self, args: Any, kwargs: Any) -> str:
        """The key of a call with these arguments."""
        raise NotImplementedError

    def singleton_owner_of(self, key: str) -> str | None:
        """What the key was set to, which is a task id. None if it is not set, or cannot be read."""
        raise NotImplementedError

    def singleton_delete_key(self, key: str) -> None:
        raise NotImplementedError

    def singleton_key_backend(self) -> Any:
        raise NotImplementedError

    def singleton_keeps_key_during_run(self) -> bool:
        return True

    def singleton_client(self) -> Any:
        """The backend's own Redis client. None if it has none: its keys then get no lease."""
        client = getattr(self.singleton_key_backend(), "redis", None)
        return client if isinstance(client, (redis.Redis, redis.RedisCluster)) else None

    @property
    def singleton_lease_seconds(self) -> float:
        return settings.default_ttl(self.app.conf)

    @property
    def singleton_returns_after_crash(self) -> bool:
        """Whether a killed job runs again. Its key must then outlive the crash, or a new call could
        overlap that run."""
        return bool(self.acks_late or getattr(self, "retry_on_worker_lost", False))

    def start_strategy(self, app: Celery, consumer: Any, **kwargs: Any) -> Any:
        """Celery calls this for each task in a worker's main process, as that starts to consume."""
        main_process.of_this_process().watch(self)
        return super().start_strategy(app, consumer, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the body with its key on a lease. A subclass's ``__call__`` comes first, so the key
        is worked out inside any context that it sets up, such as Flask's."""
        if not (lease := self._new_lease()):
            return super().__call__(*args, **kwargs)
        try:
            lease.start(shorten=not self.singleton_returns_after_crash)
            value = super().__call__(*args, **kwargs)
            lease.end()  # It is in the try block because a soft time limit can interrupt it.
        except Exception:
            lease.end()
            raise
        except BaseException:  # The process or greenlet is being killed, and no hook will run.
            lease.stop()
            raise
        return value

    def _new_lease(self) -> KeyLease | None:
        """None if the call is not a worker's run of a message, or if its key can have no lease. The
        body then runs as under the other library."""
        request = self.request
        if request.called_directly or request.is_eager or fake_stores or self._lease:
            return None
        try:
            if not self.singleton_keeps_key_during_run():
                return None
            if not (client := self.singleton_client()):
                _warn_once_of_no_lease(type(self.singleton_key_backend()).__name__)
                return None
            key, task_id = self.singleton_key_of_request(request), text_of(request.id)
            lease = KeyLease(client, key, task_id, self.singleton_lease_seconds)
        except SoftTimeLimitExceeded:
            raise
        except Exception as error:
            # The text of any other error may have the task's arguments in it.
            cause = error if isinstance(error, ConfigurationError) else type(error).__name__
            message = "%s[%s] runs with no lease on its key: %s"
            report.log(logging.WARNING, "drop_in_key", message, self.name, request.id, cause)
            return None
        if lease.is_for_another_calls_key:
            return None
        request.update(singleton_key_lease=lease)
        return lease

    @property
    def _lease(self) -> KeyLease | None:
        return getattr(self.request, "singleton_key_lease", None)

    def _end_lease_for_retry(self, task_id: str | None) -> None:
        """Call it before a retry is published. The retry may start at once on another worker, which
        would otherwise take the lease for what is left of the key's timeout."""
        if self._lease and task_id == self.request.id:
            self._lease.end()

    def lock_status(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigurationError(
            f"{self.name} has no lock_status(): its key does not say whether a job is queued or "
            "running. Read the state of the call's result, or give the task base=SingletonTask."
        )

    def cancel_job(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigurationError(
            f"{self.name} has no cancel_job(): its workers keep no record of a cancelled job. "
            "Call revoke() on the call's result, or give the task base=SingletonTask."
        )

    def _named_arguments(self, given: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
        """Picks the arguments that make a key. One that the call left out counts as its default."""
        parameters = signature_of(self.run).parameters.values()
        known = {p.name: p.default for p in parameters if p.default is not Parameter.empty}
        known.update(given)
        return {name: known[name] for name in names}

    def _publish_under_key(self, key: str, *positional: Any, **options: Any) -> Any:
        """Publishes a call that has set ``key``, and deletes the key again if that fails."""
        task_id = text_of(options["task_id"])
        if isinstance(key, str) and len(key) <= _LONGEST_KEY:
            options["headers"] = {**(options.get("headers") or {}), KEY_HEADER: [task_id, key]}
        try:
            return super().apply_async(*positional, **options)
        except Exception:
            self.singleton_delete_key(key)
            raise

    def _release_key(self, args: Any, kwargs: Any, release: Callable[[], object]) -> None:
        """Calls ``release``, which deletes the key of these arguments, as the job ends.

        It does not if this run's key has lapsed or timed out, and a later call has set it again.
        """
        request, lease = self.request, self._lease
        if lease:
            lease.stop()  # A restore that is still pending must not bring the deleted key back.
        try:
            sent_under = key_in_header(request)
            if sent_under and sent_under != self.singleton_key_of(args, kwargs):
                self.singleton_delete_own_key(sent_under, request.id)
            if not (lease and lease.has_lost_key()):
                release()
        except OUTAGES:
            if not lease:
                raise
            lease.delete()

    def singleton_key_of_request(self, request: Context) -> str:
        return key_in_header(request) or self.singleton_key_of(request.args, request.kwargs)

    def singleton_delete_own_key(self, key: str, task_id: str) -> None:
        if self.singleton_owner_of(key) == text_of(task_id):
            self.singleton_delete_key(key)


@cache
def _warn_once_of_no_lease(backend: str) -> None:
    report.log(
        logging.WARNING,
        "drop_in_key",
        "The backend %s has no Redis client named `redis`, so its keys get no lease. After a crash "
        "a key stays until its timeout, and a job that outlasts its timeout can be overlapped.",
        backend,
    )


def key_in_header(request: Context) -> str | None:
    """Users pass a request's headers on to other tasks, so a header for another id is ignored."""
    match header_of(request, KEY_HEADER):
        case [task_id, str(key)] if task_id == text_of(request.id):
            return key
    return None
