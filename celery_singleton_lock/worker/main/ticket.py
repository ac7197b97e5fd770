"""A message that the main process minds: until its turn comes, and then until it has run."""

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

if TYPE_CHECKING:
    from ..delivery import Delivery
    from .request import WatchedRequest


class Ticket:
    __slots__ = (
        "_packed", "arrived_at", "ask_at", "awaited", "delivery", "expires_at", "keeps",
        "number", "raw", "request", "stamps", "task", "task_id", "token", "waits_for",
    )  # fmt: skip

    def __init__(self, request: WatchedRequest, delivery: Delivery) -> None:
        #: These two are None once its body is dropped.
        self.request: WatchedRequest | None = request
        self.delivery: Delivery | None = delivery
        self._packed = b""
        #: Kombu's message.
        self.raw: Any = request.message
        self.token, self.task_id, self.stamps = request.token, request.id, delivery.message.stamps
        self.arrived_at = request.received_at
        expires = request.expires
        self.expires_at = monotonic() + expires.timestamp() - time() if expires else math.inf
        self.number = math.inf
        #: For monitors. A copy of a running job waits for nothing that they should show.
        self.task, self.waits_for = sys.intern(request.name), ""
        #: The record in whose line it stands, and those where it may have a permit.
        self.awaited: str | None = None
        self.keeps: tuple[str, ...] = ()
        #: When to ask again without being woken.
        self.ask_at = math.inf

    def parts(self) -> tuple[Holder, Message]:
        if self.delivery:
            return self.delivery.holder, self.delivery.message
        parts: tuple[Holder, Message] = _unpack(self._packed)
        return parts

    def note(self, holder: Holder, message: Message, verdict: Verdict) -> None:
        """Takes in what the store has said."""
        self.number, self.awaited, self.keeps = float(holder.ticket or "inf"), None, ()
        if not isinstance(verdict, Wait):
            self.keeps = tuple(holder.records)
        elif verdict.lock:
            self.awaited = sys.intern(holder.records[verdict.lock - 1])
            self.keeps = tuple(holder.records[: verdict.lock - 1]) if verdict.keeps else ()
        elif verdict.cause == "paused":
            self.awaited = sys.intern(keys.whole_task(message.task))
        is_waiter = isinstance(verdict, Wait) and verdict.cause != "copy"
        self.waits_for = sys.intern(report.awaited(holder, verdict)) if is_waiter else ""
        if self.request:
            self.request.hear(verdict, self.waits_for)
        if not self.delivery:
            self._packed = _pack((holder, message))

    def drop_body(self) -> None:
        """What is left takes a tenth of the memory. It can stand in line, but not start."""
        self._packed = _pack(self.parts())
        self.request = self.delivery = None

    def order(self) -> tuple[float, float]:
        return self.number, self.arrived_at


#: The first ticket that was packed. Others are mostly the same, and are compressed against it.
_sample: list[bytes] = []


def _pack(parts: tuple[Holder, Message]) -> bytes:
    data = pickle.dumps(parts)
    if not _sample:
        _sample.append(data)
    packer = zlib.compressobj(wbits=-12, memLevel=1, zdict=_sample[0])  # Small tables set up fast.
    return packer.compress(data) + packer.flush()


def _unpack(packed: bytes) -> Any:
    return pickle.loads(zlib.decompressobj(wbits=-12, zdict=_sample[0]).decompress(packed))
