"""The scripts, typed: one method for each change of state."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import redis

from ..config.settings import Settings
from ..runtime import report
from . import encoding, keys
from .connection import Connection, ScriptError
from .encoding import ms, present
from .holder import Holder, Restorable
from .message import Message, Outcome
from .pool import Pool
from .server import BadKey, Server
from .verdicts import Granted, Joined, Send, TicketRenewal, Verdict, Wait, verdict_of
from .wakeups import Wakeups

T = TypeVar("T")

#: As long as a worker remembers a revoked id, by default.
_REVOKED_FOR = 10800
#: One script opens at most this many records, or writes this many small things. Either takes a few
#: milliseconds, for which the server does nothing else.
_RECORDS, _SMALL_THINGS = 200, 2000
#: A direct call waits for this many leases, which outlasts a dead holder.
_USUAL_WAIT = 1.2


def _batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _around_bad_keys(items: Sequence[T], step: Callable[[Sequence[T]], object]) -> list[T]:
    """Does a step for many items at once. Returns those for which a bad key prevents it."""
    try:
        step(items)
    except BadKey:
        if (half := len(items) // 2) == 0:
            return list(items)
        return _around_bad_keys(items[:half], step) + _around_bad_keys(items[half:], step)
    return []


class Store:
    """Every method raises ``Unavailable`` if Redis, or a key that it needs, cannot be used."""

    def __init__(self, settings: Settings, pool: Pool | None = None) -> None:
        self.settings = settings
        self.pool = pool or Pool(Server(settings))
        self.server = self.pool.server

    def for_background(self) -> Store:
        """The same store on a connection of its own, for one background thread."""
        return Store(self.settings, Pool(self.server, background=True))

    def close(self) -> None:
        """Closes its idle connections. It can still be used, and then opens new ones."""
        self.pool.close()

    def run(
        self,
        script: str,
        names: Sequence[str],
        fields: dict[str, Any],
        *,
        wait: bool = True,
        **encoded: str,
    ) -> Any:
        """Runs a script on the keys with these names, and reads its reply if it has one."""
        arguments = encoding.arguments(fields, **encoded)
        reply = self.pool.use(Connection.run, script, names, arguments, wait)
        if isinstance(reply, ScriptError):
            kinds = {"kinds": [keys.kind_of(name) for name in names]}
            bad = self.run("check", names, kinds)["bad"] if script != "check" else [keys.EPOCH]
            raise self.server.bad_key(list(bad) or ["unknown"]) from reply
        return reply and encoding.decode(reply)

    def check_epoch(self) -> None:
        """Notices whether Redis has forgotten its locks, and if so, tells it that it has."""
        self.pool.use(Connection.check_epoch)

    # Locks

    def usual_wait(self, holder: Holder) -> float:
        return _USUAL_WAIT * holder.ttl

    def acquire(
        self, holder: Holder, *, ticket_ttl: float = 0, nested: bool = False
    ) -> Granted | Wait:
        """Takes the locks. With ``ticket_ttl``, the holder lines up for that long if it must."""
        fields = {"bid": _bid(holder, ticket_ttl=ms(ticket_ttl), nested=nested)}
        names, encoded = holder.keys(), holder.encoded(self.settings)
        verdict: Granted | Wait = verdict_of(self.run("acquire", names, fields, holder=encoded))
        holder.ticket = verdict.ticket
        return verdict

    def renew(
        self, leases: Sequence[tuple[Holder, Restorable | None]]
    ) -> tuple[str, set[str], set[str]]:
        """The epoch, the tokens that are lost, and those that have a bad key."""
        epoch, lost, failed = "", set[str](), set[str]()

        def renew_some(some: Sequence[tuple[Holder, Restorable | None]]) -> None:
            nonlocal epoch
            names = keys.with_lines(record for holder, _ in some for record in holder.records)
            encoded = f"[{','.join([self._lease(*lease) for lease in some])}]"
            reply = self.run("renew", names, {"memory": ms(self.settings.memory)}, leases=encoded)
            epoch = reply["epoch"]
            lost.update(reply["lost"])

        for batch in _batches(leases, _SMALL_THINGS):
            failed.update(holder.token for holder, _ in _around_bad_keys(batch, renew_some))
        return epoch, lost, failed

    def _lease(self, holder: Holder, own: Restorable | None) -> str:
        restore = ""
        if own:
            facts = present(
                epoch=own.epoch, fence=str(own.fence), run=own.run and present(**own.run)
            )
            facts |= {"age": ms(own.age), "within": ms(holder.restores_within(self.settings))}
            restore = f',"restore":{encoding.encode(facts)}'
        return f'{{"holder":{holder.encoded(self.settings)}{restore}}}'

    def release(self, holder: Holder) -> None:
        """If a key is bad, it frees the other locks before it raises."""

        def release_some(needs: Sequence[Any]) -> None:
            part = holder if needs is holder.needs else replace(holder, needs=needs)
            names, encoded = part.keys(), part.encoded(self.settings)
            self.run("release", names, {"bid": _bid(part)}, holder=encoded)

        if _around_bad_keys(holder.needs, release_some):
            raise BadKey("a lock's key cannot be read")

    # Lines

    def renew_tickets(
        self,
        waiter: str,
        records: Mapping[str, bool],
        ticket_ttl: float,
        unwanted: Collection[str] = (),
    ) -> TicketRenewal:
        """Keeps a waiter's places for ``ticket_ttl`` seconds; with none, it leaves them all.

        ``records`` says of each whether the waiter has a ticket there.
        """
        standing = TicketRenewal("", [], set())
        fields = {
            "waiter": waiter,
            "ticket_ttl": ms(ticket_ttl),
            "unwanted": dict.fromkeys(unwanted, 1),
        }

        def renew_some(some: Sequence[str]) -> None:
            awaited = [records[record] for record in some]
            reply = self.run("renew_tickets", keys.with_lines(some), fields | {"awaited": awaited})
            standing.epoch = reply["epoch"]
            standing.reserved += [
                (token, some[i - 1], kept) for i, token, kept in reply["reserved"]
            ]
            standing.absent.update(some[i - 1] for i in reply["absent"])

        for batch in list(_batches(list(records), _RECORDS)) or [()]:
            standing.absent.update(_around_bad_keys(batch, renew_some))
        return standing

    def leave_lines(self, waiter: str, records: Collection[str]) -> None:
        """Gives up all of a waiter's tickets and reservations at these records."""
        self.renew_tickets(waiter, dict.fromkeys(records, False), ticket_ttl=0)

    def give_back(self, waiter: str, waiting: Sequence[tuple[Holder, Message]]) -> None:
        """Takes messages out of their lines, and keeps each one's place for when it returns."""

        def give_back_some(some: Sequence[tuple[Holder, Message]]) -> None:
            names, entries = list[str](), []
            for holder, message in some:
                names += (keys.message_marker(message.call), *holder.keys())
                facts = encoding.encode(present(call=message.call, ticket=holder.ticket))
                entries.append(f'{facts[:-1]},"holder":{holder.encoded(self.settings)}}}')
            fields = {"waiter": waiter, "memory": ms(self.settings.memory)}
            self.run("give_back", names, fields, messages=f"[{','.join(entries)}]")

        for batch in _batches(waiting, _RECORDS // 2):  # Most have a job and one lock.
            _around_bad_keys(batch, give_back_some)

    def wakeups(self, waiter: str) -> Wakeups:
        wakeups = Wakeups(self.server, self.settings.prefix, waiter)
        wakeups.subscribe()
        return wakeups

    def idle_workers(self, queue: str) -> int:
        """How many workers have a free slot for the queue. Where an ACL hides that, one may."""

        def count(connection: Connection) -> int:
            with suppress(redis.exceptions.NoPermissionError):
                channel = self.server.key(keys.idle_channel(queue, connection.database))
                return int(connection.command("PUBLISH", channel, ""))
            return 1

        return int(self.pool.use(count))

    # Runs: the caller's side

    def claim(self, message: Message) -> Joined | Send:
        reply = self.run("claim", message.job_keys(), {}, message=message.encoded(self.settings))
        verdict: Joined | Send = _read(message, reply)
        return verdict

    def confirm(self, message: Message, due: int) -> None:
        # A lost confirmation only costs a message, unless it is to replace an older call.
        wait, encoded = message.policy.replaces, message.encoded(self.settings)
        self.run("confirm", message.job_keys(), {"due": due}, wait=wait, message=encoded)

    def draw_ticket(self, message: Message) -> str:
        """The message's number in its job's line."""
        names = keys.with_lines([message.record])
        fields, encoded = {"app_lease": ms(self.settings.ttl)}, message.encoded(self.settings)
        return str(self.run("draw_ticket", names, fields, message=encoded)["ticket"])

    def revoke(self, names: Sequence[str]) -> None:
        """Notes task ids, or the names of stamps."""
        for batch in _batches(names, _SMALL_THINGS):
            self.run("revoke", [keys.REVOKED], {"names": batch, "memory": ms(_REVOKED_FOR)})

    def is_result_shared(self, message: Message) -> bool:
        """Whether other callers may rely on the result that is stored under the message's id."""
        names = (keys.run_marker(message.gen or message.call), message.record)
        return bool(
            self.run("result_is_shared", names, {}, message=message.encoded(self.settings))["lent"]
        )

    # Runs: the worker's side

    def deliver(
        self,
        holder: Holder,
        message: Message,
        *,
        ticket_ttl: float = 0,
        reserve: bool = False,
        alone: bool = False,
    ) -> Verdict:
        """Decides what becomes of a message. It keeps the run, and its holder the ticket, that
        they are given."""
        fields: dict[str, Any] = {"bid": _bid(holder, ticket_ttl=ms(ticket_ttl), reserve=reserve)}
        if alone:
            fields["alone"] = True
        if message.policy.keeps_order:
            fields["app_lease"] = ms(self.settings.ttl)
        while True:
            reply = self._about(holder, message, "deliver", fields)
            if placed := reply.pop("placed", None):
                message.place(placed["gen"], placed.get("rank"))
            holder.ticket = reply.get("ticket", holder.ticket)
            if verdict := _read(message, reply):
                return verdict  # type: ignore[no-any-return]

    def outranked(self, messages: Sequence[Any]) -> list[int]:
        """The positions of the messages for which a higher rank has been published."""
        found = []
        for start in range(0, len(messages), _RECORDS):
            some = messages[start : start + _RECORDS]
            ranks = {"ranks": [message.rank for message in some]}
            names = [key for each in some for key in (each.record, keys.whole_task(each.task))]
            reply = self.run("outranked", names, ranks)
            found += [start + position - 1 for position in reply["outranked"]]
        return found

    def hold_for_workflow(self, holder: Holder) -> bool:
        """Keeps a run's permits for its workflow. False if it has lost any."""
        names, encoded = keys.with_lines(holder.records), holder.encoded(self.settings)
        return bool(self.run("hold_for_workflow", names, {}, holder=encoded)["held"])

    def mark_closing(self, holder: Holder, interval: float = 0) -> None:
        self.server.retry_at = 0  # It cannot be made up for later, so it is worth a wait.
        self.run(
            "mark_closing", holder.records[:1], present(token=holder.token, interval=ms(interval))
        )

    def finish(
        self,
        holder: Holder | None,
        message: Message,
        outcome: Outcome,
        *,
        followable: bool = False,
        readable: bool = False,
    ) -> None:
        """Ends a message's part in its run. Without a holder, no permit is freed."""
        fields = present(outcome=outcome, followable=followable, readable=readable)
        try:
            self._about(holder, message, "finish", fields | {"bid": _bid(holder) if holder else {}})
        except BadKey:
            if holder:
                self.release(holder)
            raise

    def block_copies(self, running: Mapping[str, str], lasts: float) -> None:
        """Keeps copies of running messages waiting. ``running`` has their names, by token."""
        fields = {"lasts": ms(lasts), "memory": ms(self.settings.memory)}
        for tokens in _batches(list(running), _SMALL_THINGS):
            names = [keys.message_marker(running[token]) for token in tokens]
            self.run("block_copies", names, fields | {"tokens": tokens})

    def keep_outcome(self, holder: Holder, message: Message) -> bool:
        """Whether the outcome of a body that has lost its locks is still its message's."""
        names = (keys.message_marker(message.call), message.record)
        encoded = message.encoded(self.settings)
        return bool(
            self.run("keep_outcome", names, {"token": holder.token}, message=encoded)["counts"]
        )

    def delete_markers(self, calls: Sequence[str]) -> None:
        """These messages were acknowledged, and no copy of them can come."""
        for batch in _batches(calls, _SMALL_THINGS):
            self.run("delete_markers", [keys.message_marker(call) for call in batch], {})

    def _about(
        self, holder: Holder | None, message: Message, script: str, fields: dict[str, Any]
    ) -> Any:
        markers = keys.message_marker(message.call), keys.run_marker(message.gen or message.call)
        names = [*markers, *message.job_keys()]
        encoded = {"message": message.encoded(self.settings)}
        if holder:
            names += holder.keys(1)
            encoded["holder"] = holder.encoded(self.settings)
        return self.run(script, names, fields, wait=True, **encoded)


def _bid(holder: Holder, **how: Any) -> dict[str, Any]:
    """The scripts' ``bid``, which _locks.lua defines."""
    return present(waiter=holder.waiter, ticket=holder.ticket, **how)


def _read(message: Message, reply: dict[str, Any]) -> Any:
    """The verdict on a message. None if it has moved to another run, and must ask again."""
    if hung := reply.pop("hung", None):
        report.hung(message.task, *hung)
    return None if reply["kind"] == "moved" else verdict_of(reply)
