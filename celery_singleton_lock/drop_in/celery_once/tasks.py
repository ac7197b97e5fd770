"""``QueueOnce``, the task class of celery-once."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from celery import Task, states, uuid
from celery.result import EagerResult
from kombu.utils.encoding import bytes_to_str

from ...config.parameters import signature_of
from ...errors import ConfigurationError
from ...merging.header import text_of
from ..task import DropInTask
from .backends.redis import calling_task_id
from .exceptions import AlreadyQueued
from .helpers import import_backend, queue_once_key

__all__ = ["AlreadyQueued", "QueueOnce"]


class QueueOnce(DropInTask):
    """A task whose call raises ``AlreadyQueued`` while the same job is queued or running."""

    abstract = True

    #: ``graceful``: a duplicate returns a ``REJECTED`` result, and does not raise.
    #: ``keys``: the parameters that make the key; by default, all that the call gives.
    #: ``timeout``: the seconds after which the key expires. A running job keeps it all the same.
    #: ``unlock_before_run``: the key is deleted as the body starts, and not when it has ended.
    #: One call can override the first and the third: ``apply_async(once={"graceful": True})``.
    once: Mapping[str, Any] = {"graceful": False, "unlock_before_run": False}

    @property
    def config(self) -> Any:
        return self.app.conf

    @property
    def once_config(self) -> Any:
        if not (found := getattr(self.config, "ONCE", None)):
            raise ConfigurationError(
                f"{self.name}: QueueOnce needs the setting ONCE, such as {{'backend': "
                "'celery_once.backends.Redis', 'settings': {'url': 'redis://my-host:6379/0'}}"
            )
        return found

    @property
    def once_backend(self) -> Any:
        return import_backend(self.once_config)

    @property
    def default_timeout(self) -> Any:
        return self.once_config.get("settings", {}).get("default_timeout", 3600)

    def unlock_before_run(self) -> Any:
        return self.once.get("unlock_before_run", False)

    def get_key(self, args: Any = None, kwargs: Any = None) -> str:
        """Calls with the same key are duplicates, even if they are calls of different tasks."""
        arguments = self._get_call_args(args or (), kwargs or {})
        if (names := self.once.get("keys")) is not None:
            arguments = self._named_arguments(arguments, names)
        return queue_once_key(self.name, arguments)

    def _get_call_args(self, args: Any, kwargs: Any) -> dict[str, Any]:
        """The arguments by name, without defaults. A task that is passed as ``self`` is left out,
        because it prints differently in each process."""
        given = signature_of(self.run).bind(*args, **kwargs).arguments
        return {n: v for n, v in given.items() if not (n == "self" and isinstance(v, Task))}

    def apply_async(
        self, args: Any = None, kwargs: Any = None, *positional: Any, **options: Any
    ) -> Any:
        once = {**self.once, **(options.pop("once", None) or {})}
        if positional:
            raise TypeError("QueueOnce.apply_async() takes its options only as keywords")
        if options.get("retries"):  # The key of the first try is still set.
            self._end_lease_for_retry(options.get("task_id"))
            return super().apply_async(args, kwargs, **options)
        key = self.get_key(args, kwargs)
        options["task_id"] = options.get("task_id") or uuid()
        timeout = once.get("timeout", self.default_timeout)
        previous = calling_task_id.set(text_of(options["task_id"]))
        try:
            self.once_backend.raise_or_lock(key, timeout=timeout)
        except AlreadyQueued:
            if once.get("graceful"):
                return EagerResult(None, None, states.REJECTED)
            raise
        finally:
            calling_task_id.reset(previous)
        return self._publish_under_key(key, args, kwargs, **options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.unlock_before_run():
            self._clear_key(args, kwargs)
        return super().__call__(*args, **kwargs)

    def after_return(
        self, status: str, retval: Any, task_id: str, args: Any, kwargs: Any, einfo: Any
    ) -> None:
        if not self.unlock_before_run():
            self._clear_key(args, kwargs)

    def _clear_key(self, args: Any, kwargs: Any) -> None:
        delete = partial(self.singleton_delete_key, self.get_key(args, kwargs))
        self._release_key(args, kwargs, delete)

    def singleton_key_backend(self) -> Any:
        return self.once_backend

    def singleton_keeps_key_during_run(self) -> bool:
        return not self.unlock_before_run()

    def singleton_key_of(self, args: Any, kwargs: Any) -> str:
        return self.get_key(args, kwargs)

    def singleton_owner_of(self, key: str) -> str | None:
        client = self.singleton_client()
        return bytes_to_str(client.get(key)) if client else None

    def singleton_delete_key(self, key: str) -> None:
        self.once_backend.clear_lock(key)
