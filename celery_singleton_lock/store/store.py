"""The Lua scripts as Python methods. Each script's header in ``lua/`` says who runs it and why.

A method here builds the script's keys and arguments, and turns its reply into a verdict. The
scripts that only operators use are in ``admin.py``.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

import redis

from ..config.settings import Settings
from ..runtime import report
from . import encoding, keys
from .connection import Connection, ScriptError
from .encoding import ms, present, quote
from .holder import Holder, Restorable
from .message import Message, Outcome
from .pool import Pool
from .server import BadKey, Server
from .verdicts import Granted, Joined, Send, TicketRenewal, Verdict, Wait, verdict_of
from .wakeups import Wakeups

T = TypeVar("T")

#: Seconds for which Redis notes a revoked id. By default, a Celery worker remembers one as long.
REVOKED_FOR = 10800
#: Long lists are sent in batches, because Redis serves nobody else while a script runs. A batch of
#: either size takes it a few milliseconds. The first is for scripts that do much for each record,
#: such as advancing its line, and the second for those that make a few small writes for each item.
_RECORDS_PER_SCRIPT, _ITEMS_PER_SCRIPT = 200, 2000
#: Unless it is told otherwise, a holder without a message waits for this many leases. That is
#: enough for the locks of a dead holder to lapse.
_USUAL_WAIT_IN_LEASES = 1.2
#: Seconds for which a job is remembered whose message is known to have a copy. That copy stays on
#: the broker until a worker takes it, and a queue's workers may be stopped over a holiday.
_COPY_LASTS_FOR = 14 * 24 * 3600


def _batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _skipping_bad_keys(items: Sequence[T], run_script: Callable[[Sequence[T]], object]) -> list[T]:
    """Runs a script for all the items, and returns those for which a damaged key made it fail.

    One damaged key fails the whole script, and must not cost the other items their locks. So after
    a failure this tries each half by itself, down to single items.
    """
    try:
        run_script(items)
    except BadKey:
        if (half := len(items) // 2) == 0:
            return list(items)
        halves = items[:half], items[half:]
        return [item for some in halves for item in _skipping_bad_keys(some, run_script)]
    return []


class Store:
    """An app's locks in Redis.

    A method raises ``Unavailable`` if Redis cannot be used, or its subclass ``BadKey`` if a key
    that it needs is damaged. The methods that serve many holders at once skip such a key instead.
    """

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
        """Runs a script, and returns its decoded reply, which is empty if it has none.

        ``names`` are its keys, without the prefix. Its ``args`` are ``fields``, and the values in
        ``encoded``, which are JSON already. Without ``wait``, it does not wait for the reply.
        """
        arguments = encoding.arguments(fields, **encoded)
        reply = self.pool.use(Connection.run, script, names, arguments, wait)
        if isinstance(reply, ScriptError):
            # check.lua finds the damaged keys. If that fails too, it can only be for the epoch's.
            kinds = {"kinds": [keys.kind_of(name) for name in names]}
            bad = self.run("check", names, kinds)["bad"] if script != "check" else [keys.EPOCH]
            raise self.server.bad_key(list(bad) or ["unknown"]) from reply
        return reply and encoding.decode(reply)

    def check_epoch(self) -> None:
        """Runs epoch.lua if Redis has lost the epoch's key, or is another server than before.

        That begins a grace period, in which running holders can restore their locks.
        """
        self.pool.use(Connection.check_epoch)

    # Locks

    def usual_wait(self, holder: Holder) -> float:
        """Seconds for which a direct call waits for its locks, as does ``hold()`` by default."""
        return _USUAL_WAIT_IN_LEASES * holder.ttl

    def acquire(
        self, holder: Holder, *, ticket_ttl: float = 0, nested: bool = False
    ) -> Granted | Wait:
        """Takes all the locks of a holder that has no message, or none of them.

        With ``ticket_ttl``, a holder that has to wait gets a ticket that lasts for that many
        seconds, whose number is stored in ``holder.ticket``. _locks.lua explains ``nested``.
        """
        request = _lock_request(holder.waiter, holder.ticket, ticket_ttl, nested=nested)
        names, encoded = holder.keys(), holder.encoded(self.settings)
        reply = self.run("acquire", names, {}, holder=encoded, request=request)
        verdict: Granted | Wait = verdict_of(reply)
        holder.ticket = verdict.ticket
        return verdict

    def renew(
        self, leases: Sequence[tuple[Holder, Restorable | None]]
    ) -> tuple[str, set[str], set[str]]:
        """Extends each holder's lease. One with a ``Restorable`` also gets back permits that Redis
        has lost. Returns the epoch's start time, the tokens that have lost their locks, and the
        tokens that could not be renewed because of a damaged key."""
        epoch, lost, failed = "", set[str](), set[str]()

        def renew_some(some: Sequence[tuple[Holder, Restorable | None]]) -> None:
            nonlocal epoch
            names = keys.with_lines(record for holder, _ in some for record in holder.records)
            encoded = f"[{','.join([self._encoded_lease(*lease) for lease in some])}]"
            fields = {"marker_ttl": ms(self.settings.marker_ttl)}
            reply = self.run("renew", names, fields, leases=encoded)
            epoch = reply["epoch"]
            lost.update(reply["lost"])

        for batch in _batches(leases, _ITEMS_PER_SCRIPT):
            failed.update(holder.token for holder, _ in _skipping_bad_keys(batch, renew_some))
        return epoch, lost, failed

    def _encoded_lease(self, holder: Holder, restorable: Restorable | None) -> str:
        """One of renew.lua's ``leases``. It is joined as text, to reuse the holder's JSON."""
        restore = ""
        if restorable:
            run = restorable.run and present(**restorable.run)
            fields = present(epoch=restorable.epoch, fence=str(restorable.fence), run=run)
            fields["age"] = ms(restorable.age)
            fields["within"] = ms(holder.restores_within(self.settings))
            restore = f',"restore":{encoding.encode(fields)}'
        return f'{{"holder":{holder.encoded(self.settings)}{restore}}}'

    def release(self, holder: Holder) -> None:
        """Frees the holder's permits, and removes its tickets. If the key of one lock is damaged,
        it frees the other locks before it raises ``BadKey``."""

        def release_some(permit_specs: Sequence[Any]) -> None:
            part = (
                holder
                if permit_specs is holder.permit_specs
                else replace(holder, permit_specs=permit_specs)
            )
            names, encoded = part.keys(), part.encoded(self.settings)
            self.run("release", names, {}, holder=encoded, request=_lock_request(part.waiter))

        if _skipping_bad_keys(holder.permit_specs, release_some):
            raise BadKey("a lock's key cannot be read")

    # Lines

    def renew_tickets(
        self,
        waiter: str,
        records: Mapping[str, bool],
        ticket_ttl: float,
        unwanted: Collection[str] = (),
    ) -> TicketRenewal:
        """A waiter's heartbeat: keeps its tickets and reserved permits for ``ticket_ttl`` seconds.

        ``records`` says for each record whether the waiter has a ticket there. Only then may
        placeholders that hold up that line time out. The permits that are reserved for the
        ``unwanted`` tokens are freed, and so are all if ``ticket_ttl`` is 0.
        """
        renewal = TicketRenewal("", [], set())
        fields = {
            "waiter": waiter,
            "ticket_ttl": ms(ticket_ttl),
            "unwanted": dict.fromkeys(unwanted, 1),
        }

        def renew_some(some: Sequence[str]) -> None:
            awaited = [records[record] for record in some]
            reply = self.run("renew_tickets", keys.with_lines(some), fields | {"awaited": awaited})
            renewal.epoch = reply["epoch"]
            renewal.reserved += [(token, some[i - 1], kept) for i, token, kept in reply["reserved"]]
            renewal.absent.update(some[i - 1] for i in reply["absent"])

        # Without records the script still runs once, so that the caller learns whether Redis is up.
        for batch in list(_batches(list(records), _RECORDS_PER_SCRIPT)) or [()]:
            renewal.absent.update(_skipping_bad_keys(batch, renew_some))
        return renewal

    def leave_lines(self, waiter: str, records: Collection[str]) -> None:
        """Gives up all of a waiter's tickets and reservations at these records."""
        self.renew_tickets(waiter, dict.fromkeys(records, False), ticket_ttl=0)

    def save_turns(self, waiter: str, waiting: Sequence[tuple[Holder, Message]]) -> None:
        """Takes waiting messages out of their lines, and keeps each one's turn for its next
        delivery. The caller then gives them back to the broker."""

        def save_some(some: Sequence[tuple[Holder, Message]]) -> None:
            names, entries = list[str](), []
            for holder, message in some:
                names += (keys.message_marker(message.call), *holder.keys())
                entry = encoding.encode(present(call=message.call, ticket=holder.ticket))
                # The holder is JSON already, so it is put in as text, before the closing brace.
                entries.append(f'{entry[:-1]},"holder":{holder.encoded(self.settings)}}}')
            fields = {"waiter": waiter, "marker_ttl": ms(self.settings.marker_ttl)}
            self.run("save_turns", names, fields, messages=f"[{','.join(entries)}]")

        # Most messages have two records: their job's, and one named lock's.
        for batch in _batches(waiting, _RECORDS_PER_SCRIPT // 2):
            _skipping_bad_keys(batch, save_some)

    def wakeups(self, waiter: str) -> Wakeups:
        """Subscribes to the channel on which the scripts wake that waiter."""
        wakeups = Wakeups(self.server, self.settings.prefix, waiter)
        wakeups.subscribe()
        return wakeups

    def idle_workers(self, queue: str) -> int:
        """How many workers have a free pool slot for the queue.

        Each of them subscribes to the queue's idle channel, and PUBLISH replies with the number of
        subscribers. If an ACL bars the channel, the answer is 1, as some worker may be idle.
        """

        def count(connection: Connection) -> int:
            with suppress(redis.exceptions.NoPermissionError):
                channel = self.server.key(keys.idle_channel(queue, connection.database))
                return int(connection.command("PUBLISH", channel, ""))
            return 1

        return int(self.pool.use(count))

    # Runs: the caller's side

    def claim(self, message: Message) -> Joined | Send:
        """Assigns a call to a run. After ``Send``, the caller publishes it and then confirms."""
        reply = self.run("claim", message.job_keys(), {}, message=message.encoded(self.settings))
        verdict: Joined | Send = _verdict_on(message, reply)
        return verdict

    def confirm(self, message: Message, due: int) -> None:
        """Notes that the message is on the broker. ``due`` is from its verdict ``Send``."""
        # Usually the caller need not wait for the reply: without a confirmation, the next duplicate
        # just sends a follower. Under "latest" it waits, because this is what replaces older calls.
        wait, encoded = message.policy.replaces, message.encoded(self.settings)
        self.run("confirm", message.job_keys(), {}, wait=wait, due=str(due), message=encoded)

    def draw_ticket(self, message: Message) -> str:
        """Under "wait", puts a placeholder for the message in its job's line, before the message
        is published. Returns the placeholder's ticket number."""
        names = [*keys.with_lines([message.record]), keys.REVOKED]
        fields, encoded = {"app_lease": ms(self.settings.ttl)}, message.encoded(self.settings)
        return str(self.run("draw_ticket", names, fields, message=encoded)["ticket"])

    def revoke(self, names: Sequence[str]) -> None:
        """Notes revoked task ids or stamps, so that no call joins their messages."""
        for batch in _batches(names, _ITEMS_PER_SCRIPT):
            self.run("revoke", [keys.REVOKED], {"names": batch, "lasts": ms(REVOKED_FOR)})

    def is_result_shared(self, message: Message) -> bool:
        """Whether other callers may rely on the result that is stored under the message's id."""
        names = (keys.run_marker(message.run_name or message.call), message.record)
        encoded = message.encoded(self.settings)
        return bool(self.run("result_is_shared", names, {}, message=encoded)["is_shared"])

    # Runs: the worker's side

    def deliver(
        self,
        holder: Holder,
        message: Message,
        *,
        ticket_ttl: float = 0,
        reserve: bool = False,
        cannot_follow: bool = False,
    ) -> Verdict:
        """Decides what becomes of a delivered message, and if it is to run, asks for its locks.

        With ``ticket_ttl``, it joins a line if it has to wait. With ``reserve``, its permits are
        only reserved. With ``cannot_follow``, it runs instead of following a run whose result it
        could not read. A run or a rank that it is given is stored in ``message``, and a ticket
        number in ``holder``.
        """
        request = _lock_request(holder.waiter, holder.ticket, ticket_ttl, reserve=reserve)
        fields: dict[str, Any] = {}
        if cannot_follow:
            fields["cannot_follow"] = True
        if message.policy.keeps_order:
            fields["app_lease"] = ms(self.settings.ttl)
        while True:
            reply = self._run_for_message("deliver", holder, message, fields, request=request)
            if assigned := reply.pop("assigned", None):
                message.assign_run(assigned["run_name"], assigned.get("rank"))
            holder.ticket = reply.get("ticket", holder.ticket)
            if verdict := _verdict_on(message, reply):
                return verdict  # type: ignore[no-any-return]

    def outranked(self, messages: Sequence[Any]) -> list[int]:
        """The positions of the running messages that a newer call is to stop, under "restart"."""
        found = []
        for start in range(0, len(messages), _RECORDS_PER_SCRIPT):
            some = messages[start : start + _RECORDS_PER_SCRIPT]
            ranks = {"ranks": [message.rank for message in some]}
            names = [key for each in some for key in (each.record, keys.whole_task(each.task))]
            reply = self.run("outranked", names, ranks)
            found += [start + position - 1 for position in reply["outranked"]]
        return found

    def hold_for_workflow(self, holder: Holder) -> bool:
        """Makes the holder's permits last until ``max_hold`` without a heartbeat, for the workflow
        that its job spans. Returns False, and changes nothing, if it has lost any of them."""
        names, encoded = keys.with_lines(holder.records), holder.encoded(self.settings)
        return bool(self.run("hold_for_workflow", names, {}, holder=encoded)["held"])

    def mark_closing(
        self,
        holder: Holder,
        interval: float = 0,
        all_locks: bool = False,
        failed: Message | None = None,
    ) -> bool:
        """Keeps new calls from joining the holder's run, whose outcome is about to be visible.

        ``interval`` is the job's ``min_interval`` if it has succeeded. Calls join within that. With
        ``all_locks``, jobs under ``lock_wait`` can see at each of its locks that it is closing.
        ``failed`` is its message if Celery has failed that, perhaps before it had a run to close.
        Returns whether the run was cancelled, in which case its outcome must be dropped.
        """
        # After a failure, requests are refused for a while without trying Redis. This one tries
        # anyway, because it is of no use once the outcome is visible.
        self.server.retry_at = 0
        fields = present(token=holder.token, min_interval=ms(interval))
        if failed:
            fields["failed"] = {"call": failed.call, "ttl": ms(holder.ttl)}
        records = holder.records if all_locks else holder.records[:1]
        return bool(self.run("mark_closing", records, fields))

    def finish(
        self,
        holder: Holder | None,
        message: Message,
        outcome: Outcome,
        *,
        followable: bool = False,
        readable: bool = False,
        error: str | None = None,
    ) -> None:
        """Ends a message's part in its run, and frees the holder's locks, if a holder is given.

        ``followable`` says that followers may take this outcome for their own, and ``readable``
        that they can read it from the result backend. If no backend stores a failure, ``error`` is
        its exception as JSON, which is kept for them in the run's marker.
        """
        encoded = {"outcome": quote(outcome)}
        if followable:
            encoded["followable"] = "true"
        if readable:
            encoded["readable"] = "true"
        if holder:
            encoded["request"] = _lock_request(holder.waiter)
        try:
            fields = {"error": error} if error else {}
            self._run_for_message("finish", holder, message, fields, **encoded)
        except BadKey:  # The run cannot be ended, but the locks whose keys are sound can be freed.
            if holder:
                self.release(holder)
            raise

    def block_copies(self, running: Mapping[str, str], lasts: float) -> None:
        """Makes copies of running messages wait for ``lasts`` seconds, or with 0 lets them go on.

        ``running`` has each message's name, by the token of the delivery that runs it.
        """
        fields = {"lasts": ms(lasts), "marker_ttl": ms(self.settings.marker_ttl)}
        for tokens in _batches(list(running), _ITEMS_PER_SCRIPT):
            names = [keys.message_marker(running[token]) for token in tokens]
            self.run("block_copies", names, fields | {"tokens": tokens})

    def drop_copies(self, name: str) -> None:
        """Says that the message of that name is over, so that its copies are dropped unrun."""
        marker_ttl = max(self.settings.marker_ttl, _COPY_LASTS_FOR)
        self.run("drop_copies", [keys.message_marker(name)], {"marker_ttl": ms(marker_ttl)})

    def keep_outcome(self, holder: Holder, message: Message) -> bool:
        """Whether Celery may store the outcome of a body that has lost its locks. It may not if
        another delivery of the message has started or ended meanwhile."""
        names = (keys.message_marker(message.call), message.record)
        encoded = message.encoded(self.settings)
        return bool(
            self.run("keep_outcome", names, {"token": holder.token}, message=encoded)["counts"]
        )

    def delete_markers(self, calls: Sequence[str]) -> None:
        """Deletes the markers of the messages with these names, whose acks the broker has
        confirmed. A marker stays if Redis knows that its message may have a copy."""
        for batch in _batches(calls, _ITEMS_PER_SCRIPT):
            self.run("delete_markers", [keys.message_marker(call) for call in batch], {})

    def _run_for_message(
        self,
        script: str,
        holder: Holder | None,
        message: Message,
        fields: dict[str, Any],
        **encoded: str,
    ) -> Any:
        """Runs deliver.lua or finish.lua, which take the same keys."""
        names = [
            keys.message_marker(message.call),
            keys.run_marker(message.run_name or message.call),
            *message.job_keys(),
        ]
        encoded["message"] = message.encoded(self.settings)
        if holder:
            names += holder.keys(1)  # Its first lock is the job, whose keys are listed already.
            encoded["holder"] = holder.encoded(self.settings)
        return self.run(script, names, fields, wait=True, **encoded)


@lru_cache(maxsize=64)
def _lock_request(
    waiter: str | None, ticket: str | None = None, ticket_ttl: float = 0, **flags: bool
) -> str:
    """The scripts' ``request``, as JSON. It says how a holder asks this time: see _locks.lua. It is
    cached, because it is the same for all jobs that do not wait."""
    return encoding.encode(
        present(waiter=waiter, ticket=ticket, ticket_ttl=ms(ticket_ttl), **flags)
    )


def _verdict_on(message: Message, reply: dict[str, Any]) -> Any:
    """Reads the reply of claim.lua or deliver.lua, and logs it if that says the job looks hung.

    Returns None if the message was reassigned to another run, and so has to ask again.
    """
    if hung := reply.pop("hung", None):
        report.hung(message.task, *hung)
    return None if reply["kind"] == "reassigned" else verdict_of(reply)
