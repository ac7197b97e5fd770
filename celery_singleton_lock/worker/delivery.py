"""A delivered message, read as a bid for its locks. Main process and pool read it alike."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING, Any, NamedTuple

from ..config.locks import Need
from ..merging.envelope import BEAT_HEADER, Envelope, header_of, random_name
from ..merging.result import stores_results
from ..runtime import report
from ..store import Bid, Call, Verdict, store_of

if TYPE_CHECKING:
    from celery.app.task import Context

    from ..task import SingletonTask

#: Where the receipt travels to the pool: in the request's properties, which a retry leaves behind.
RECEIPT = "singleton_receipt"


class Receipt(NamedTuple):
    """What the main process knows of one delivery."""

    token: str
    at: float
    content_type: str | None = None
    waiter: str | None = None


def ignores_result(task: SingletonTask, request: Context) -> bool:
    asked = vars(request).get("ignore_result")
    return bool(task.ignore_result if asked is None else asked)


class Delivery(Bid):
    task: SingletonTask
    call: Call
    #: The claim that its caller, which runs other code, made under another identity.
    _stray: Call | None = None

    def __init__(self, task: SingletonTask, request: Context) -> None:
        options = task.singleton_options
        job = options.job(request.args, request.kwargs)
        stored = not ignores_result(task, request) and stores_results(task)
        self.store = store_of(task.app)
        # There is no receipt if a custom Strategy makes its own requests.
        self.receipt = Receipt(*(request.properties or {}).get(RECEIPT) or (random_name(), 0))

        envelope, ambiguous = Envelope.read(request, request.id), False
        if not envelope:
            envelope, ambiguous = _envelope_for(task, request, stored)
        elif envelope.gen and envelope.job and envelope.job != job.identity:
            self._stray = options.call(envelope)
            envelope = Envelope(
                envelope.id, envelope.call, watched=envelope.watched, firm=envelope.firm
            )
        envelope.job = job.identity

        call = options.call(envelope)
        call.stored, call.pinned = stored and envelope.watched, envelope.watched
        call.retry, call.parent = bool(request.retries), request.parent_id
        call.redelivered = bool((request.delivery_info or {}).get("redelivered"))
        call.first_delivery = ambiguous and not call.redelivered
        needs = (Need(call.record), *job.locks)
        super().__init__(self.receipt.token, needs, options.ttl, task, request.id, options.max_hold)
        self.call, self.hostname = call, request.hostname
        self.waiter, self.ticket = self.receipt.waiter, envelope.ticket

    @classmethod
    def if_valid(cls, task: SingletonTask, request: Context) -> Delivery | None:
        """None if its arguments make no job. The pool meets the same error, and fails the task."""
        try:
            return cls(task, request)
        except Exception:
            return None

    def ask(self, **how: Any) -> Verdict:
        if self._stray:
            self.store.withdraw(self._stray)
            self._stray = None
        verdict = self.store.acquire(self, **how)
        if verdict.stuck:
            report.stuck(self.task, *verdict.stuck)
        return verdict


def _envelope_for(task: SingletonTask, request: Context, stored: bool) -> tuple[Envelope, bool]:
    """For a message not sent by ``apply_async``; and whether another may have its name."""
    # A sender may use one id twice. The due time or the Redis broker's tag tells such calls apart.
    mark = request.eta or (request.properties or {}).get("delivery_tag")
    name = hashlib.blake2s(f"{task.name} {request.id} {request.retries} {mark}".encode())
    firm = any((request.callbacks, request.errbacks, request.chord, request.group))
    firm = firm or request.chain is not None  # A chain's last step has an empty one.
    watched = firm or (stored and not header_of(request, BEAT_HEADER))
    envelope = Envelope(request.id, name.hexdigest()[:24], watched=watched, firm=firm)
    return envelope, not mark
