"""``Singleton``, the task class of celery-singleton. What it calls a lock is a key here."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from celery import uuid
from kombu.utils.encoding import bytes_to_str

from ...config.parameters import signature_of
from ...merging.header import text_of
from ..task import DropInTask
from . import util
from .backends import get_backend
from .config import Config
from .exceptions import DuplicateTaskError

if TYPE_CHECKING:
    from celery import Celery


def clear_locks(app: Celery) -> None:
    """Deletes all of the app's keys, those of running jobs too."""
    config = Config(app)
    get_backend(config).clear(config.key_prefix)


class Singleton(DropInTask):
    """A task whose call returns the existing job's result while that job is queued or running."""

    abstract = True
    #: ``SingletonTask`` has options with these names, and ``doctor`` would take these for them.
    singleton_extra_options = ("unique_on", "on_duplicate")

    #: The parameter or parameters that make the key. If it is empty, all arguments do.
    unique_on: str | Sequence[str] | None = None
    #: Whether a duplicate raises ``DuplicateTaskError``; ``singleton_raise_on_duplicate`` if None.
    raise_on_duplicate: bool | None = None
    #: The seconds after which the key expires; ``singleton_lock_expiry`` if None. A running job
    #: keeps it all the same.
    lock_expiry: int | None = None

    #: A subclass or a test may set these, in place of what the app's settings give.
    _singleton_config: Config | None = None
    _singleton_backend: Any = None

    @property
    def singleton_config(self) -> Config:
        return self._singleton_config or Config(self.app)

    @property
    def singleton_backend(self) -> Any:
        return self._singleton_backend or get_backend(self.singleton_config)

    @property
    def _raise_on_duplicate(self) -> bool:
        own = self.raise_on_duplicate
        return bool(self.singleton_config.raise_on_duplicate if own is None else own)

    def generate_lock(self, task_name: str, task_args: Any = None, task_kwargs: Any = None) -> str:
        """Calls with the same key are duplicates, even if they are calls of different tasks."""
        if names := self.unique_on:
            given = signature_of(self.run).bind(*task_args or (), **task_kwargs or {}).arguments
            names = [names] if isinstance(names, str) else names
            task_args, task_kwargs = None, self._named_arguments(given, names)
        prefix = self.singleton_config.key_prefix
        return util.generate_lock(task_name, task_args, task_kwargs, key_prefix=prefix)

    def aquire_lock(self, lock: str, task_id: str) -> Any:
        """Sets the key if it is free. The name is spelt as celery-singleton spells it."""
        own = self.lock_expiry
        expiry = self.singleton_config.lock_expiry if own is None else own
        return self.singleton_backend.lock(lock, task_id, expiry=expiry)

    def get_existing_task_id(self, lock: str) -> Any:
        return self.singleton_backend.get(lock)

    def unlock(self, lock: str) -> None:
        self.singleton_backend.unlock(lock)

    def release_lock(self, task_args: Any = None, task_kwargs: Any = None) -> None:
        self.unlock(self.generate_lock(self.name, task_args, task_kwargs))

    def apply_async(
        self,
        args: Any = None,
        kwargs: Any = None,
        task_id: str | None = None,
        producer: Any = None,
        link: Any = None,
        link_error: Any = None,
        shadow: str | None = None,
        **options: Any,
    ) -> Any:
        args, kwargs = args or [], kwargs or {}
        key, is_retry = self.generate_lock(self.name, args, kwargs), options.get("retries")
        options |= {"producer": producer, "link": link, "link_error": link_error, "shadow": shadow}
        options |= {"args": args, "kwargs": kwargs, "task_id": task_id or uuid()}
        if is_retry and task_id:
            return self._send_retry(key, options)
        return self._send_unless_duplicate(key, options)

    def _send_unless_duplicate(self, key: str, options: dict[str, Any]) -> Any:
        while True:  # It goes round again if the existing job ends between the two steps.
            if result := self.lock_and_run(lock=key, **options):
                return result
            if existing := self.get_existing_task_id(key):
                return self.on_duplicate(existing)

    def _send_retry(self, key: str, options: dict[str, Any]) -> Any:
        """A retry is no duplicate of its own first try, which celery-singleton takes it for. It is
        a duplicate of any other call that has its key.

        A retry with other arguments is another job, so the key of the former ones is deleted.
        """
        request, task_id, former = self.request, options["task_id"], None
        self._end_lease_for_retry(task_id)
        if request.id == task_id:
            former = self.singleton_key_of_request(request)
            if key == self.generate_lock(self.name, request.args, request.kwargs):
                key = former  # The caller's key, which the worker may spell differently.
        if self.singleton_owner_of(key) == text_of(task_id):
            result = super().apply_async(**options)
        else:
            result = self._send_unless_duplicate(key, options)
        if former and former != key:
            self.singleton_delete_own_key(former, task_id)
        return result

    def lock_and_run(self, lock: str, *args: Any, task_id: Any = None, **kwargs: Any) -> Any:
        """Sets the key and publishes the call. Returns None if the key was set already."""
        if not self.aquire_lock(lock, task_id):
            return None
        return self._publish_under_key(lock, *args, task_id=task_id, **kwargs)

    def on_duplicate(self, existing_task_id: str) -> Any:
        """Gives what a duplicate call returns."""
        if not self._raise_on_duplicate:
            return self.AsyncResult(existing_task_id)
        message = f"Attempted to queue a duplicate of task ID {existing_task_id}"
        raise DuplicateTaskError(message, task_id=existing_task_id)

    def on_success(self, retval: Any, task_id: str, args: Any, kwargs: Any) -> None:
        self._release_after_run(args, kwargs)

    def on_failure(self, exc: Any, task_id: str, args: Any, kwargs: Any, einfo: Any) -> None:
        self._release_after_run(args, kwargs)

    def _release_after_run(self, args: Any, kwargs: Any) -> None:
        release = partial(self.release_lock, task_args=args, task_kwargs=kwargs)
        self._release_key(args, kwargs, release)

    def singleton_key_backend(self) -> Any:
        return self.singleton_backend

    def singleton_key_of(self, args: Any, kwargs: Any) -> str:
        return self.generate_lock(self.name, args, kwargs)

    def singleton_owner_of(self, key: str) -> str | None:
        task_id: str | None = bytes_to_str(self.singleton_backend.get(key))
        return task_id

    def singleton_delete_key(self, key: str) -> None:
        self.unlock(key)
