"""What ``QueueOnce`` and ``Singleton`` have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from inspect import Parameter
from typing import TYPE_CHECKING, Any

from ..config.parameters import signature_of
from ..merging.header import header_of, text_of
from ..store import Unavailable, admin, keys, locking_store
from ..task import SingletonTask
from . import abandoned_keys
from .options import KeyOptions, OptionSource, lock_name

if TYPE_CHECKING:
    from celery import Celery
    from celery.app.task import Context

#: A message header: the task id, and the key that the caller has set for it. A worker cannot always
#: work that key out again, as JSON turns a tuple into a list, and a retry may change the arguments.
KEY_HEADER = "singleton_key"
#: A longer key gets no header, because RabbitMQ refuses a message whose headers are too large.
_LONGEST_KEY = 1024


class DropInTask(SingletonTask):
    """A task whose key decides which calls are duplicates, and whose lock keeps its runs apart."""

    #: ``config/unread.py`` and ``app_class.py`` read this. The task's attributes are the other
    #: library's business, and as there, it does not inherit from the app's own task class.
    singleton_is_drop_in = True

    def singleton_key_of(self, args: Any, kwargs: Any) -> str:
        """The key of a call with these arguments."""
        raise NotImplementedError

    def singleton_owner_of(self, key: str) -> str | None:
        """What the key was set to, which is a task id. None if it is not set, or cannot be read."""
        raise NotImplementedError

    def singleton_delete_key(self, key: str) -> None:
        raise NotImplementedError

    @property
    def singleton_option_source(self) -> OptionSource:
        return OptionSource(self)

    @cached_property
    def singleton_options(self) -> KeyOptions:
        return KeyOptions(self)

    def start_strategy(self, app: Celery, consumer: Any, **kwargs: Any) -> Any:
        abandoned_keys.watch_main_process()
        return super().start_strategy(app, consumer, **kwargs)

    def _call_with_locks(self, *call: Any) -> Any:
        abandoned_keys.watch_pool()
        return super()._call_with_locks(*call)

    def _call_in_place(self, body: Callable[[], Any], *_: Any, **__: Any) -> Any:
        """A direct call and ``apply()`` take no lock, as in the other libraries."""
        return body()

    def _named_arguments(self, given: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
        """Picks the arguments that make a key. One that the call left out counts as its default."""
        parameters = signature_of(self.run).parameters.values()
        known = {p.name: p.default for p in parameters if p.default is not Parameter.empty}
        known.update(given)
        return {name: known[name] for name in names}

    def _waiting_job(self, key: str) -> str | None:
        """The task id of a message that waits in a worker for this key's lock, if there is one.

        A call is a duplicate of that message even if the key has timed out. Otherwise a job that
        outlasts its timeout would gather one more waiting message at each timeout, without end.
        """
        if store := locking_store(self.app):
            with suppress(Unavailable):
                for entry in admin.look(store, [keys.lock(lock_name(key))]).entries:
                    if entry.state == "waiting" and entry.task_id:
                        return entry.task_id
        return None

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

        It does not if this job's key has timed out and a later call has set it again. A message
        without ``KEY_HEADER``, such as the other library's, deletes the key whoever has set it.
        """
        request = self.request
        try:
            if sent_under := key_in_header(request):
                key = self.singleton_key_of(args, kwargs)
                if key != sent_under:
                    self.singleton_delete_own_key(sent_under, request.id)
                if self.singleton_owner_of(key) not in (None, text_of(request.id)):
                    return
            release()
        except abandoned_keys.OUTAGES:
            if request.called_directly or request.is_eager:  # There is a caller to tell.
                raise
            abandoned_keys.delete_later(self, request)

    def singleton_key_of_request(self, request: Context) -> str:
        return key_in_header(request) or self.singleton_key_of(request.args, request.kwargs)

    def singleton_delete_own_key(self, key: str, task_id: str) -> None:
        if self.singleton_owner_of(key) == text_of(task_id):
            self.singleton_delete_key(key)

    def singleton_release_without_hooks(self) -> None:
        """Deletes the current request's key, when its job has ended in the pool and Celery has not
        called the hook that would do so."""
        self.singleton_delete_own_key(self.singleton_key_of_request(self.request), self.request.id)


def key_in_header(request: Context) -> str | None:
    """Users pass a request's headers on to other tasks, so a header for another id is ignored."""
    match header_of(request, KEY_HEADER):
        case [task_id, str(key)] if task_id == text_of(request.id):
            return key
    return None
