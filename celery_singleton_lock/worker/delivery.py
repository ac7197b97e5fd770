"""A delivered message, read as a bid for its locks. Main process and pool read it alike."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import report
from ..envelope import BEAT_HEADER, Envelope, header_of, random_name
from ..locks import Need
from ..result import stores_results
from ..store import Bid, Call, Store, Verdict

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


def receipt_of(request: Context) -> Receipt:
    # There is none if a custom Strategy makes its own requests.
    return Receipt(*(request.properties or {}).get(RECEIPT) or (random_name(), 0))


def ignores_result(task: SingletonTask, request: Context) -> bool:
    asked = vars(request).get("ignore_result")
    return bool(task.ignore_result if asked is None else asked)


def bid_of(task: SingletonTask, request: Context, store: Store) -> tuple[Bid, Call]:
    options, receipt = task.singleton_options, receipt_of(request)
    job = options.job(request.args, request.kwargs)
    ttl = options.ttl or store.settings.ttl
    stored = not ignores_result(task, request) and stores_results(task)

    envelope, ambiguous = Envelope.read(request, request.id), False
    stray = None
    if not envelope:
        envelope, ambiguous = _envelope_for(task, request, stored)
    elif envelope.gen and envelope.job and envelope.job != job.identity:
        # The caller runs other code than this worker, and made its claim under another identity.
        stray = Call(envelope, options.record(envelope.job), options.policy, ttl)
        envelope = Envelope(
            envelope.id, envelope.call, watched=envelope.watched, firm=envelope.firm
        )
    envelope.job = job.identity

    # Without an identity, a message is a job of its own: only its copies are its duplicates.
    call = Call(envelope, options.record(job.identity or envelope.call), options.policy, ttl)
    call.stored, call.pinned = stored and envelope.watched, envelope.watched
    call.retry, call.parent = bool(request.retries), request.parent_id
    call.redelivered = bool((request.delivery_info or {}).get("redelivered"))
    call.first_delivery = ambiguous and not call.redelivered
    call.stray = stray
    needs = (Need(call.record), *job.locks)
    bid = Bid(receipt.token, needs, ttl, task, request.id, request.hostname, options.max_hold, call)
    bid.waiter, bid.ticket = receipt.waiter, envelope.ticket
    return bid, call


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


def ask(store: Store, bid: Bid, call: Call, **how: Any) -> Verdict:
    """``store.acquire``, keeping in the envelope what the message has been given."""
    envelope = call.envelope
    if call.stray:
        store.withdraw(call.stray)
        call.stray = None
    while True:
        verdict = store.acquire(bid, **how)
        bid.ticket = envelope.ticket = verdict.ticket
        if verdict.gen:
            envelope.gen, envelope.rank = verdict.gen, verdict.rank
        if verdict.stuck:
            report.stuck(bid.task, *verdict.stuck)
        if verdict.kind != "again":
            return verdict
