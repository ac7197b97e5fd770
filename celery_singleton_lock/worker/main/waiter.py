"""What the main process keeps of a delivery that has joined a line, until it leaves the pool."""

from __future__ import annotations

import math
import pickle
import sys
import zlib
from time import monotonic, time
from typing import TYPE_CHECKING, Any

from ...runtime import report
from ...store import Holder, Message, keys
from ...store.verdicts import Verdict, Wait
from .phase import Phase

if TYPE_CHECKING:
    from ...merging.header import Header
    from ..delivery import Delivery
    from .request import SingletonRequest


class Waiter:
    """A delivery that waits for its locks. Its entry in a line in Redis is its *ticket*.

    A worker can have tens of thousands, so each is small, and can do without its request. The
    ``waiter`` of the scripts and of a ``Holder`` is something else: the name of the process that
    has the tickets.
    """

    __slots__ = (
        "_delivery", "_phase_without_request", "arrived_at", "ask_at", "awaited", "expires_at",
        "job_hash", "keeps", "message", "request", "stamps", "task", "task_id", "ticket_number",
        "token", "waits_for",
    )  # fmt: skip

    def __init__(self, request: SingletonRequest, delivery: Delivery) -> None:
        #: None once the body has been dropped.
        self.request: SingletonRequest | None = request
        #: Once the body has been dropped, only the delivery's holder and message, compressed.
        self._delivery: Delivery | bytes = delivery
        #: Kombu's message, by which the broker knows this delivery.
        self.message: Any = request.message
        self.token, self.task_id, self.stamps = request.token, request.id, delivery.message.stamps
        #: Python's hash of its job's record, which takes less memory than the name. It is 0 until
        #: the first verdict. ``Line`` finds a cancelled job's waiters by it.
        self.job_hash = 0
        #: When it reached this worker, and when its ``expires`` passes, by ``time.monotonic()``.
        self.arrived_at = request.received_at
        expires = request.expires
        self.expires_at = monotonic() + expires.timestamp() - time() if expires else math.inf
        #: The lowest number is first in line. It is infinite until Redis has given it one.
        self.ticket_number = math.inf
        #: The task's name, and what ``celery inspect`` says that it waits for. The second is empty
        #: for the copy of a running job's message, which ``inspect`` does not list.
        self.task, self.waits_for = sys.intern(request.name), ""
        #: The record in whose line its ticket is, if it has a ticket.
        self.awaited: str | None = None
        #: The records in which a permit may be reserved for it.
        self.keeps: tuple[str, ...] = ()
        #: When it asks Redis for its locks again even if no wake-up has come, by
        #: ``time.monotonic()``. That includes the end of its ``lock_wait``. A wait for a rate has a
        #: timer of the loop instead.
        self.ask_at = math.inf

    @property
    def phase(self) -> Phase:
        """The request's phase, or the waiter's own once its body has been dropped. Only
        ``Mover.move`` sets it."""
        return self.request.phase if self.request else self._phase_without_request

    @phase.setter
    def phase(self, phase: Phase) -> None:
        if self.request:
            self.request.phase = phase
        else:
            self._phase_without_request = phase

    @property
    def delivery(self) -> Delivery | None:
        """None once the body has been dropped."""
        return None if isinstance(self._delivery, bytes) else self._delivery

    def holder_and_message(self) -> tuple[Holder, Message]:
        """What the scripts need to know of it. Without a body these are unpacked anew at each call,
        so a change to them is lost unless they are passed to ``note_verdict``."""
        if isinstance(self._delivery, bytes):
            return _unpack(self._delivery)
        return self._delivery.holder, self._delivery.message

    def note_verdict(self, holder: Holder, message: Message, verdict: Verdict) -> None:
        """Works out from Redis's answer where it now has a ticket, and where it has permits, and
        has its request announce the verdict. Call it only through ``WaiterTable.note_verdict``,
        because the ticket renewer keeps counts of ``awaited`` and ``keeps``."""
        self.ticket_number, self.awaited, self.keeps = float(holder.ticket or "inf"), None, ()
        self.job_hash = hash(holder.records[0])
        if not isinstance(verdict, Wait):
            self.keeps = tuple(holder.records)
        elif verdict.lock:
            self.awaited = sys.intern(holder.records[verdict.lock - 1])
            self.keeps = tuple(holder.records[: verdict.lock - 1]) if verdict.keeps else ()
        elif verdict.cause == "paused":
            self.awaited = sys.intern(keys.whole_task(message.task))
        is_listed = isinstance(verdict, Wait) and verdict.cause != "copy"
        self.waits_for = sys.intern(report.awaited(holder, verdict)) if is_listed else ""
        if self.request:
            self.request.announce_verdict(verdict, self.waits_for)
        else:
            self._delivery = _pack((holder, message))

    def drop_body(self) -> None:
        """Lets go of the request, which frees nine tenths of a waiter's memory. The caller frees
        the body in kombu's message. The waiter keeps its place in line but cannot start, so at its
        turn it is given back, and arrives again whole."""
        self._delivery = _pack(self.holder_and_message())
        self._phase_without_request, self.request = self.phase, None

    def header_for_next_delivery(self) -> Header | None:
        """RabbitMQ's class usually gives a message back by publishing a copy. With this header, the
        copy keeps the message's name, run, rank and ticket number. A requeued message, as on the
        Redis broker, comes back without it.

        None if there is no body to copy. Also None for a message that came without a header, under
        a policy that merges nothing, if its name is made only from a task id. A second call with
        that id has the same name, and one of the two would be dropped as a copy of the other.
        """
        delivery = self.delivery
        if not delivery or (
            delivery.message.name_may_repeat and not delivery.message.policy.merges
        ):
            return None
        return delivery.header_for_copy()

    def order(self) -> tuple[float, float]:
        """Sorts waiters as their lines do. Those without a number come last, by arrival."""
        return self.ticket_number, self.arrived_at


#: The first pickle that ``_pack`` made. Waiters differ in little but their ids, so it serves as
#: zlib's preset dictionary for all of them.
_dictionary: list[bytes] = []


def _pack(holder_and_message: tuple[Holder, Message]) -> bytes:
    """Compresses what a waiter without a body still needs to ask Redis. The bytes never leave this
    process, which alone has their dictionary."""
    data = pickle.dumps(holder_and_message)
    if not _dictionary:
        _dictionary.append(data)
    # For so little data, most of zlib's time goes into making its tables, so they are kept small.
    packer = zlib.compressobj(wbits=-12, memLevel=1, zdict=_dictionary[0])
    return packer.compress(data) + packer.flush()


def _unpack(packed: bytes) -> tuple[Holder, Message]:
    """Makes new objects of what ``_pack`` returned, so a change to them is lost unless they are
    packed again."""
    data = zlib.decompressobj(wbits=-12, zdict=_dictionary[0]).decompress(packed)
    holder_and_message: tuple[Holder, Message] = pickle.loads(data)
    return holder_and_message
