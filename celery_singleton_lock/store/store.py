"""The scripts, typed: one method for each change of state."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeVar

from ..settings import Settings
from .link import Link
from .server import Server
from .terms import Bid, Call, Lines, Outcome, Restorable, Verdict
from .wakeups import Wakeups

T = TypeVar("T")

#: As long as a worker remembers a revoked id, by default.
_REVOKED_FOR = 10800
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().raw_decode


def _ms(seconds: float | None) -> int:
    return int(seconds * 1000) if seconds else 0


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    """Keeps one script from holding up the server for long."""
    return (items[start : start + size] for start in range(0, len(items), size))


class Store:
    """Every method raises ``Unavailable`` if Redis cannot be used."""

    def __init__(self, settings: Settings, server: Server | None = None) -> None:
        self.settings = settings
        self.server = server or Server(settings)
        self.link = Link(self.server, background=server is not None)
        self._memory = _ms(settings.memory)

    def apart(self) -> Store:
        """The same store on a connection of its own, for one background thread."""
        return Store(self.settings, self.server)

    def run(
        self, script: str, names: Sequence[str], fields: dict[str, Any], *, wait: bool = True
    ) -> Any:
        """Runs a script on the keys with these names, and reads its reply."""
        prefix = self.settings.prefix
        keys = [(prefix + name).encode("utf-8", "surrogatepass") for name in names]
        reply = self.link.run(script, keys, _encode(_present(fields)).encode(), wait=wait)
        return _decode(reply.decode("utf-8", "surrogatepass"))[0]

    def beat_every(self, ttl: float) -> float:
        """A third of a lease, and often enough to restore a long one within any grace period."""
        return min(ttl, self.settings.ttl) / 3

    def usual_wait(self, bid: Bid) -> float:
        """How long a direct call waits for its locks: enough to outlast a dead holder."""
        return 1.2 * bid.ttl

    def claim(self, call: Call) -> Verdict:
        return Verdict(**self.run("claim", (call.record, "revoked"), self._call(call)))

    def confirm(self, call: Call, due: int) -> None:
        # A lost confirmation only costs a message, unless it is to replace an older call.
        fields = self._call(call) | {"id": call.envelope.id, "due": due}
        self.run("confirm", (call.record,), fields, wait=call.policy == "latest")

    def acquire(self, bid: Bid, *, patience: float = 0, reserve: bool = False) -> Verdict:
        """Takes the locks. With ``patience``, the bid lines up for that long if it must."""
        names = self._names(bid)
        # A named lock's holder may be any task, with a longer lease than this one's.
        named = len(bid.needs) > 1 or bid.needs[0].lock
        fields = self._seats(bid) | {
            "holder": self._holder(bid),
            "grace": _ms(max(bid.ttl, self.settings.ttl) if named else bid.ttl),
            "max_hold": _ms(self._cap(bid)),
            "ticket": bid.ticket,
        }
        if patience:
            fields |= {"waiter": bid.waiter, "patience": _ms(patience), "reserve": reserve}
        if call := bid.call:
            envelope = call.envelope
            names += (*self._markers(call), "revoked")
            fields |= self._call(call) | {
                "watched": envelope.watched,
                "firm": envelope.firm,
                "alone": call.alone,
                "first_delivery": call.first_delivery,
                "redelivered": call.redelivered,
                "ordered": call.policy == "wait",
            }
            if not envelope.gen and call.policy not in ("wait", "allow"):
                fields |= {"arrived": True, "id": envelope.id, "retry": False}
                if call.retry:  # never a duplicate, claim or no claim
                    fields |= {"retry": True, "gen": envelope.call}
        return Verdict(**self.run("acquire", names, fields))

    def renew(self, leases: Sequence[tuple[Bid, Restorable | None]]) -> tuple[str, set[str]]:
        """The epoch, and the tokens that are lost."""
        epoch, lost = "", set()
        for batch in _batches(leases, 2000):
            names = [name for bid, _ in batch for name in self._names(bid)]
            reply = self.run("renew", names, {"leases": [self._lease(*lease) for lease in batch]})
            epoch = reply["epoch"]
            lost.update(reply["lost"])
        return epoch, lost

    def mark(
        self, bid: Bid, *, sealed: bool = False, copied: bool = False, interval: float = 0
    ) -> None:
        fields = {"token": bid.token, "sealed": sealed, "copied": copied, "interval": _ms(interval)}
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
        names = self._names(bid)
        fields: dict[str, Any] = {"token": bid.token, "limits": [n.limit for n in bid.needs]}
        if bid.waiter:
            fields |= {"waiter": bid.waiter, "task": bid.task and bid.task.name, "id": bid.task_id}
        if call := bid.call:
            names += self._markers(call)
            fields |= {
                "call": call.envelope.call,
                "gen": call.envelope.gen,
                "rank": call.envelope.rank,
                "ttl": _ms(call.ttl),
                "memory": self._memory,
                "outcome": outcome,
                "readable": readable,
                "copied": copied,
                "interval": _ms(interval),
            }
        self.run("release", names, fields)

    def tend(
        self, waiter: str, records: Sequence[str], patience: float, unwanted: Collection[str] = ()
    ) -> Lines:
        """Keeps a waiter's places for ``patience`` seconds. With none, it gives them all up."""
        epoch, reserved, absent = "", [], set[str]()
        fields = {
            "waiter": waiter,
            "patience": _ms(patience) or 1,
            "leave": not patience,
            "unwanted": dict.fromkeys(unwanted, True),
        }
        for batch in list(_batches(records, 200)) or [()]:
            reply = self.run("tend", [n for r in batch for n in (r, f"line:{r}")], fields)
            epoch = reply["epoch"]
            reserved += [(token, batch[index - 1]) for index, token in reply["reserved"]]
            absent.update(batch[index - 1] for index in reply["absent"])
        return Lines(epoch, reserved, absent)

    def wakeups(self, waiter: str) -> Wakeups:
        return Wakeups(self.server, self.settings.prefix, waiter)

    def revoke(self, task_ids: Sequence[str]) -> None:
        for batch in _batches(task_ids, 2000):
            self.run("revoke", ("revoked",), {"ids": batch, "memory": _ms(_REVOKED_FOR)})

    def is_shared(self, task_id: str, record: str, gen: str) -> bool:
        names = (record, f"ran:gen:{gen}")
        return bool(self.run("shared", names, {"gen": gen, "id": task_id})["shared"])

    def _names(self, bid: Bid) -> list[str]:
        return [name for need in bid.needs for name in (need.record, f"line:{need.record}")]

    def _markers(self, call: Call) -> tuple[str, str]:
        envelope = call.envelope
        return f"ran:call:{envelope.call}", f"ran:gen:{envelope.gen or envelope.call}"

    def _seats(self, bid: Bid) -> dict[str, Any]:
        return {
            "token": bid.token,
            "limits": [need.limit for need in bid.needs],
            "ttl": _ms(bid.ttl),
            "beat": _ms(1.5 * self.beat_every(bid.ttl)),  # after this, it has missed one
        }

    def _holder(self, bid: Bid) -> dict[str, Any]:
        holder = {"worker": bid.hostname or socket.gethostname(), "pid": os.getpid()}
        if bid.task:
            holder["task"] = bid.task.name
        if bid.task_id:
            holder["id"] = bid.task_id
        return holder

    def _cap(self, bid: Bid) -> float | None:
        """When the locks free at the latest: a little after the body is told to stop."""
        return bid.max_hold and bid.max_hold + min(1.0, bid.ttl / 2)

    def _lease(self, bid: Bid, own: Restorable | None) -> dict[str, Any]:
        lease = self._seats(bid)
        if own:
            seat = self._holder(bid) | {"fence": str(own.fence), "sealed": own.sealed}
            if call := bid.call:
                seat |= {
                    "call": call.envelope.call,
                    "gen": call.envelope.gen,
                    "stored": call.stored,
                }
            lease |= {"epoch": own.epoch, "seat": _present(seat), "age": _ms(own.age)}
            if cap := self._cap(bid):
                lease["left"] = _ms(cap - own.age)
        return lease

    def _call(self, call: Call) -> dict[str, Any]:
        envelope = call.envelope
        return {
            "call": envelope.call,
            "gen": envelope.gen,
            "rank": envelope.rank,
            "policy": call.policy,
            "ttl": _ms(call.ttl),
            "memory": self._memory,
            "stored": call.stored,
            "retry": call.retry,
            "parent": call.parent,
            "pinned": call.pinned,
            "wants_result": call.wants_result,
            "route": call.route,
            "delay": _ms(call.delay),
            "expires": call.expires is not None and max(_ms(call.expires), 1),
        }
