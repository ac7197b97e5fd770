"""The scripts, typed: one method for each change of state."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeVar

from ..config.locks import Need
from ..config.settings import Settings
from . import arguments
from .arguments import Fields, ms, present, with_lines
from .link import Link
from .server import Server
from .terms import Bid, Call, Lines, Outcome, Restorable, Verdict
from .wakeups import Wakeups
from .wire import Wire

T = TypeVar("T")

#: As long as a worker remembers a revoked id, by default.
_REVOKED_FOR = 10800
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().raw_decode


def _batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    """Keeps one script from holding up the server for long."""
    return (items[start : start + size] for start in range(0, len(items), size))


class Store:
    """Every method raises ``Unavailable`` if Redis cannot be used."""

    def __init__(self, settings: Settings, link: Link | None = None) -> None:
        self.settings = settings
        self.link = link or Link(Server(settings))
        self.server = self.link.server

    def apart(self) -> Store:
        """The same store on a connection of its own, for one background thread."""
        return Store(self.settings, Link(self.server, background=True))

    def run(self, script: str, names: Sequence[str], fields: Fields, *, wait: bool = True) -> Any:
        """Runs a script on the keys with these names, and reads its reply if it has one."""
        reply = self.link.use(Wire.run, script, names, _encode(fields).encode(), wait)
        return reply and _decode(reply.decode("utf-8", "surrogatepass"))[0]

    def usual_wait(self, bid: Bid) -> float:
        """How long a direct call waits for its locks: enough to outlast a dead holder."""
        return 1.2 * bid.ttl

    def claim(self, call: Call) -> Verdict:
        fields = arguments.placing(call, self.settings)
        return Verdict(**self.run("claim", (call.record, "revoked"), fields))

    def confirm(self, call: Call, due: int) -> None:
        fields = arguments.placing(call, self.settings)
        fields["id"], fields["due"] = call.envelope.id, due
        # A lost confirmation only costs a message, unless it is to replace an older call.
        self.run("confirm", (call.record,), fields, wait=call.policy == "latest")

    def withdraw(self, call: Call) -> None:
        """Takes back the claim of a message that will not run."""
        self.release(Bid(call.envelope.call, [Need(call.record)], call.ttl, call=call))

    def acquire(self, bid: Bid, *, patience: float = 0, reserve: bool = False) -> Verdict:
        """Takes the locks. With ``patience``, the bid lines up for that long if it must.

        The bid and its envelope keep the ticket and the generation that they are given.
        """
        names, fields = arguments.keys(bid), arguments.seats(bid)
        fields |= arguments.lease(bid, self.settings)
        fields["holder"] = arguments.holder(bid)
        if bid.ticket:
            fields["ticket"] = bid.ticket
        if patience:
            fields |= {"waiter": bid.waiter, "patience": ms(patience), "reserve": reserve}
            fields["nested"] = bid.nested
        if bid.call:
            names.append("revoked")
            fields |= arguments.delivery(bid.call, self.settings)
        verdict = Verdict(**self.run("acquire", names, fields))
        bid.ticket = verdict.ticket
        if bid.call:
            envelope = bid.call.envelope
            envelope.ticket = verdict.ticket
            if verdict.gen:
                envelope.gen, envelope.rank = verdict.gen, verdict.rank
        if verdict.kind == "again":
            again = self.acquire(bid, patience=patience, reserve=reserve)
            return again._replace(stuck=verdict.stuck)
        return verdict

    def renew(self, leases: Sequence[tuple[Bid, Restorable | None]]) -> tuple[str, set[str]]:
        """The epoch, and the tokens that are lost."""
        epoch, lost = "", set()
        for batch in _batches(leases, 2000):
            names = with_lines(need.record for bid, _ in batch for need in bid.needs)
            fields = {"leases": [arguments.renewal(*lease, self.settings) for lease in batch]}
            reply = self.run("renew", names, fields)
            epoch = reply["epoch"]
            lost.update(reply["lost"])
        return epoch, lost

    def mark(
        self, bid: Bid, *, sealed: bool = False, copied: bool = False, interval: float = 0
    ) -> None:
        fields = present(token=bid.token, sealed=sealed, copied=copied, interval=ms(interval))
        self.server.resting_until = 0  # It cannot be made up for later, so it is worth a wait.
        self.run("mark", (bid.needs[0].record,), fields)

    def release(
        self,
        bid: Bid,
        outcome: Outcome = "lost",
        *,
        readable: bool = False,
        copied: bool = False,
        interval: float = 0,
    ) -> None:
        names, fields = arguments.keys(bid), arguments.seats(bid)
        if bid.waiter:
            fields |= present(waiter=bid.waiter, task=bid.task and bid.task.name, id=bid.task_id)
        if bid.call:
            fields |= arguments.message(bid.call, self.settings)
            fields["outcome"] = outcome
            if readable or copied or interval:
                fields |= present(readable=readable, copied=copied, interval=ms(interval))
        self.run("release", names, fields)

    def tend(
        self, waiter: str, records: Sequence[str], patience: float, unwanted: Collection[str] = ()
    ) -> Lines:
        """Keeps a waiter's places for ``patience`` seconds. With none, it leaves them all."""
        epoch, reserved, absent = "", [], set[str]()
        fields: Fields = {"waiter": waiter, "patience": ms(patience)}
        fields["unwanted"] = dict.fromkeys(unwanted, True)
        for batch in list(_batches(records, 200)) or [()]:
            reply = self.run("tend", with_lines(batch), fields)
            epoch = reply["epoch"]
            reserved += [(token, batch[index - 1]) for index, token in reply["reserved"]]
            absent.update(batch[index - 1] for index in reply["absent"])
        return Lines(epoch, reserved, absent)

    def wakeups(self, waiter: str) -> Wakeups:
        return Wakeups(self.server, self.settings.prefix, waiter)

    def revoke(self, task_ids: Sequence[str]) -> None:
        for batch in _batches(task_ids, 2000):
            self.run("revoke", ("revoked",), {"ids": batch, "memory": ms(_REVOKED_FOR)})

    def is_shared(self, task_id: str, record: str, gen: str) -> bool:
        names = (record, f"ran:gen:{gen}")
        return bool(self.run("shared", names, {"gen": gen, "id": task_id})["shared"])
