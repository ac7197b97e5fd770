"""A message in the main process: it gets its token here, and here its violent ends are seen."""

from __future__ import annotations

from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from kombu.utils.imports import symbol_by_name

from ..merging.envelope import HEADER, header_of, random_name
from ..runtime import internals
from ..store import Unavailable
from .delivery import RECEIPT, Delivery
from .put_off import put_off

if TYPE_CHECKING:
    from ..task import SingletonTask
    from .cover import Cover

    Request = Any
else:
    Request = object


class WatchedRequest(Request):
    """Mixed into the task's own ``Request`` class."""

    #: Set where the pool has child processes.
    cover: Cover | None = None
    #: Whether Celery has given up on it while its body may still run.
    cut_off = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.token, self.received_at = random_name(), monotonic()
        self.write_receipt(None)

    def write_receipt(self, waiter: str | None) -> None:
        receipt = (self.token, self.received_at, self.content_type, waiter)
        self.request_dict["properties"] = {**self.request_dict["properties"], RECEIPT: receipt}

    def delivery(self) -> Delivery | None:
        return Delivery.if_valid(self.task, internals.context_of(self))

    def was_put_off(self) -> bool:
        header = header_of(self.request_dict, HEADER)
        return isinstance(header, dict) and "put_offs" in header

    def send_back(self) -> bool:
        """Puts a held message off. It keeps its number, and lines up again when it arrives."""
        context = internals.context_of(self)
        delivery = Delivery.if_valid(self.task, context)
        return bool(delivery and put_off(delivery, context))

    def mark(self, **facts: Any) -> None:
        if delivery := self.delivery():
            with suppress(Unavailable):
                delivery.store.mark(delivery, **facts)

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        if self.cover:
            self.cover.watch(pid, self)
        super().on_accepted(pid, time_accepted)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self._cut_off()
        super().on_timeout(soft, timeout)

    def terminate(self, *args: Any, **kwargs: Any) -> None:
        self._cut_off()
        super().terminate(*args, **kwargs)

    def cancel(self, *args: Any, **kwargs: Any) -> None:
        self.cut_off = True  # No outcome shows, and this runs in a signal handler: no I/O here.
        super().cancel(*args, **kwargs)

    def _cut_off(self) -> None:
        """Its outcome is about to show. The locks stay until the body has really stopped."""
        self.cut_off = True
        self.mark(sealed=True)

    def on_failure(
        self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False
    ) -> Any:
        if self.cover and not return_ok:  # Free a dead child's locks before its job is requeued.
            self._cut_off()
            self.cover.release_if_dead(self.worker_pid)
        return super().on_failure(exc_info, send_failed_event, return_ok)


def watch_requests(task: SingletonTask) -> None:
    base = symbol_by_name(task.Request)
    if task.singleton_options.guarded and not issubclass(base, WatchedRequest):
        task.Request = type(base.__name__, (WatchedRequest, base), {})
