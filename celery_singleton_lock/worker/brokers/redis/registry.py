"""Which worker holds which message of a Redis broker, so that a dead one's can be given back.

Its keys lie beside kombu's, and are named after ``unacked_key``. So they share that key's hash tag,
and an ACL pattern such as ``~unacked*`` covers them. A worker that holds nothing has none. Only the
last two have a TTL, so no ``volatile-*`` policy evicts the others. Recovery deletes the keys of a
dead worker.

    unacked.holders         sorted set: worker -> the end of its lease, in ms of the server's clock
    unacked.held.<worker>   sorted set: entry -> a number that gives the order of arrival
    unacked.latest          hash: delivery tag -> the delivery id of the entry that was added last
    unacked.bell.<id>       list: the worker's interrupt list, a push to which ends its BRPOP
    unacked.bell.<id>.<n>   hash: it exists if the worker's nth ``push_back`` has been carried out

A worker is named "<random id> <node name>" here. An entry stands for one held message, and is a
JSON list of: the delivery tag, the key of the message's queue, how many bytes follow the message in
its field of ``unacked``, and a delivery id. A message keeps its tag when it is delivered again, but
the id is new each time. So a late or repeated write cannot touch a later delivery of the message.
"""

from __future__ import annotations

import json
import logging
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from kombu.utils.json import dumps
from redis import RedisError

from ....runtime import report, threads
from ...patches.kombu_redis import Payload
from .recovery import OVERDUE_FOR, Recovery
from .registry_client import BATCH, BackgroundClient, FailureLog, Place, RegistryClient
from .registry_writer import Writer

#: Seconds between the steps of the thread that renews the lease. Most steps send nothing.
_STEP_EVERY = 0.2
#: Seconds for which that thread waits for a reply. If an outage leaves its connection silent, it
#: must give up and renew on a new one before other workers have seen it overdue for OVERDUE_FOR.
_TIMEOUT = 0.75 * OVERDUE_FOR
#: Seconds after which the interrupt list expires, in case its worker dies before popping from it.
_INTERRUPT_LIST_TTL = 10
#: Seconds for which Redis remembers a ``push_back`` whose reply was lost. If the next try comes
#: later than that, the message is queued twice.
_PUSHED_TTL = 24 * 3600


class _Entry(NamedTuple):
    """What Redis lists for one message that this worker holds. The message is in ``unacked``."""

    #: The JSON list [delivery tag, key of the queue, bytes after the message in its field of
    #: ``unacked``, delivery id]. This exact text is the member in ``unacked.held.<worker>``.
    text: str
    #: Its score there: how many messages this worker had added before it.
    arrival: int


class Registry:
    """One worker's entries. Only one thread at a time may call its public methods.

    Only ``check``, ``add`` and ``push_back`` make a request in the caller's thread, on a
    connection of kombu's channel. The last two replace a request that kombu would have made there.
    All other writes are made in the background: by a ``Writer``, or by the thread that renews this
    worker's lease on the broker. That lease covers its messages, not its locks.
    """

    def __init__(self, name: str, lease: float, on_recovered: Callable[[str, int], None]) -> None:
        self._id = uuid.uuid4().hex
        self._worker, self._lease = f"{self._id} {name}", lease
        #: The interrupt list's name without ``global_keyprefix``, which kombu adds as it polls.
        self.interrupt_list = ""
        #: The entry of each held message, by its delivery tag.
        self._entries: dict[str, _Entry] = {}
        self._arrivals, self._push_backs = count(), count()
        #: Acknowledged entries that Redis has yet to be told of. The next ``add`` takes them along,
        #: or else the lease thread's next step submits them to the writer.
        self._acknowledged: set[str] = set()
        #: The last entries that were acknowledged. If a failover brings one back, it is removed
        #: again, whereas ``_repeat_lost_writes`` gives back any other entry that this worker has
        #: ended.
        self._acknowledged_lately: deque[str] = deque(maxlen=BATCH)
        self._failures = FailureLog()
        self._client: RegistryClient
        self._writer = Writer(self._failures)
        self._started = self._closed = False
        # The rest belongs to the thread that renews the lease.
        self._lease_client = BackgroundClient(_TIMEOUT)
        self._recovery = Recovery(self._worker, lease, on_recovered)
        self._refreshed_at = 0.0

    # Connections

    def check(self, channel: Any, queues: Iterable[str]) -> None:
        """Raises ``ResponseError`` if the server would refuse the scripts for these queues. The
        worker then takes the plain path until its next connection."""
        client = RegistryClient(channel, channel.pool)
        lists = [client.key(name) for name in (self._interrupt_list_of(channel), *queues)]
        client.run("check", self._worker, lists=lists)

    def connect(self, channel: Any) -> None:
        """Starts to use the server of this channel. Call it for each connection, since kombu may
        have failed over to another server. The first call starts the background threads."""
        self.interrupt_list = self._interrupt_list_of(channel)
        self._client = RegistryClient(channel, channel.pool)
        self._lease_client.use_settings_of(channel)
        self._writer.connect(channel)
        if self._started:
            self._submit_acknowledged()
            live = {entry.text for entry in self._entries.values()}
            write = partial(self._repeat_lost_writes, live, next(self._arrivals))
            self._writer.submit("look for writes that were lost", write)
        else:
            self._started = True
            disconnect = self._lease_client.disconnect
            threads.repeat(
                self._lease_step, lambda: self._closed, name="broker-lease", then=disconnect
            )

    def lose_connection(self, held: Mapping[str, Payload]) -> None:
        """Has the writer store the ``held`` messages again if they are missing. The server may come
        back from an outage without them, and they then exist only in this worker. Their holds go
        on, and nothing is given back here."""
        if self._started:
            # The writer's own connection may still lead to a master that Sentinel has replaced.
            self._writer.submit("reconnect", RegistryClient.disconnect)
        for tag, payload in held.items():
            write = partial(self._write_entry, self._entries[tag], payload, only_if_missing=True)
            self._writer.submit("store a message again", write)

    def flush(self) -> None:
        """Waits for all writes so far. If they keep failing it returns after a few seconds, with no
        error, and the writer goes on trying."""
        self._submit_acknowledged()
        self._writer.flush()

    def close(self) -> None:
        """Waits for the pending writes, logs those that keep failing, and ends the threads."""
        if self._started and not self._closed:
            self.flush()
            self._closed = True
            if undone := self._writer.close():
                text = (
                    "This worker ends, and could not %s on the Redis broker. Another worker "
                    "will give back the messages that Redis still lists as held by it."
                )
                report.log(logging.ERROR, "broker_writes_dropped", text, " or ".join(undone))

    # Messages

    def add(self, payload: Payload, queue: str, connection: Any = None) -> None:
        """Writes a popped message to ``unacked`` as kombu would, and its entry, in one request.
        ``queue`` is the list that the message goes back to. The request is sent on ``connection``,
        if that is given, and else through the channel's pool.

        If this raises, the write may still have been made. The caller must then end the entry with
        ``give_back``, or with ``forget`` if Redis has refused the script.
        """
        properties, arrival = payload["properties"], next(self._arrivals)
        tag, delivery_id = properties["delivery_tag"], f"{self._id[:12]}.{arrival}"
        if tag in self._entries:  # This worker still holds an earlier delivery of the message.
            self.acknowledge([tag])
        # The field is [message, exchange, routing key]. A script cuts the message out of it by the
        # length of what follows.
        tail = len(dumps([0, *_route_of(payload)])) - len("[0")
        text = json.dumps([tag, self._client.key(queue), tail, delivery_id])
        entry = self._entries[tag] = _Entry(text, arrival)
        # Acknowledgements go along only while the writer is idle. One of its pending writes could
        # store a message again after that message's acknowledgement had removed it.
        acknowledged = list(self._acknowledged)[:BATCH] if self._writer.is_idle() else []
        try:
            self._write_entry(
                entry, payload, self._client, acknowledged=acknowledged, connection=connection
            )
        except RedisError as error:
            self._failures.note("store a message", error)
            raise
        self._acknowledged.difference_update(acknowledged)

    def acknowledge(self, tags: Sequence[str]) -> None:
        """Removes these messages from Redis soon: mostly with the next ``add``, which saves a
        request for each job, and else at the lease thread's next step. If this worker dies first,
        such a message is delivered again, and its marker shows that it is over."""
        entries = [self._entries.pop(tag).text for tag in tags]
        self._acknowledged_lately.extend(entries)
        self._acknowledged.update(entries)

    def confirm(self, then: Callable[[], None]) -> None:
        """Calls ``then``, from the writer's thread, once Redis has every acknowledgement so far.
        Before the first ``connect`` there is no writer, and it is called at once."""
        if self._started:
            self._submit_acknowledged()
            self._writer.submit("acknowledge messages", lambda _: threads.log_errors(then))
        else:
            then()

    def forget(self, tag: str) -> None:
        """Forgets the entry of an ``add`` that Redis refused, and writes nothing."""
        del self._entries[tag]

    def give_back(self, messages: Mapping[str, Payload | None], place: Place) -> None:
        """Has the writer return messages to their queues. ``messages`` has each one's payload by
        its delivery tag, or None if its body was dropped. What returns is the message as ``add``
        stored it, marked as redelivered. The payload serves only to store it again if Redis has
        lost it."""
        entries = [(self._entries.pop(tag), payload) for tag, payload in messages.items()]
        tries = count()

        def write(client: RegistryClient) -> None:
            # After a failed try, the server may have come back empty. It looks the same if the try
            # succeeded and only its reply was lost, and the message is then queued twice. Held
            # messages can bear that: a singleton's copy is dropped by its run or its marker, and
            # ``end_spanning_job`` is safe to repeat.
            if next(tries):
                for entry, payload in entries:
                    if payload:
                        self._write_entry(entry, payload, client, only_if_missing=True)
            client.remove(self._worker, [entry.text for entry, _ in entries], place)

        self._writer.submit("give messages back", write)

    def push_back(self, payload: Payload, queue: str) -> None:
        """Pushes a message that was popped, but never written to ``unacked``, back to the front of
        its queue. If that fails, the writer keeps trying. It may be an ordinary task's message,
        whose copy nothing would catch, so ``push_back.lua`` makes only one of the tries count. The
        message is not marked as redelivered, since Celery has not seen it."""
        # It is named after the interrupt list, so that an ACL that allows that list allows it too.
        pushed = self._client.key(f"{self.interrupt_list}.{next(self._push_backs)}")
        keys, text = [self._client.key(queue), pushed], dumps(payload)

        def write(client: RegistryClient) -> None:
            client.run("push_back", self._worker, text, _PUSHED_TTL, lists=keys)

        try:
            write(self._client)
        except RedisError as error:
            # The key is then left to expire, since a try that timed out may still reach Redis.
            self._failures.note("put a message back", error)
            self._writer.submit("put a message back", write)
        else:
            self._writer.submit("delete a key", lambda client: client.delete(pushed))

    def interrupt_brpop(self) -> None:
        """Has the writer push to the interrupt list, which ends this worker's open BRPOP. Writes
        keep their order, so that BRPOP cannot pop a message that is given back after this call."""
        key = self._client.key(self.interrupt_list)
        self._writer.submit(
            "stop fetching",
            lambda client: client.run("interrupt", self._worker, _INTERRUPT_LIST_TTL, lists=[key]),
        )

    def _interrupt_list_of(self, channel: Any) -> str:
        """The name of this worker's interrupt list, without ``global_keyprefix``. "bell" is its
        stored name, which users' ACLs may match."""
        return f"{channel.unacked_key}.bell.{self._id}"

    def _write_entry(
        self,
        entry: _Entry,
        payload: Payload,
        client: RegistryClient,
        only_if_missing: bool = False,
        acknowledged: Sequence[str] = (),
        connection: Any = None,
    ) -> None:
        """Runs ``add.lua``, which also removes the ``acknowledged`` entries. With
        ``only_if_missing``, it does nothing for a message that ``unacked`` already has."""
        properties = payload["properties"]
        # This is what sets ``redelivered`` for a held message on Redis. The stored message is
        # marked in advance, since it is only read to be given back. The script that does so then
        # need not parse it.
        marked = properties | {"delivery_info": properties["delivery_info"] | {"redelivered": True}}
        field = dumps([payload | {"properties": marked}, *_route_of(payload)])
        args = (self._lease * 1000, *entry, time.time(), field, int(only_if_missing))
        client.run("add", self._worker, *args, *acknowledged, connection=connection)

    def _submit_acknowledged(self) -> None:
        """Passes the entries in ``_acknowledged`` to the writer. The lease thread calls this too,
        so an entry may be submitted twice, which does no harm. An entry leaves the set only once
        the writer has it, so that ``confirm`` cannot miss one that another thread is submitting."""
        if entries := list(self._acknowledged):
            write = partial(RegistryClient.remove, worker=self._worker, entries=entries)
            self._writer.submit("acknowledge messages", write)
            self._acknowledged.difference_update(entries)

    def _repeat_lost_writes(self, live: set[str], before: int, client: RegistryClient) -> None:
        """Ends again each entry that this worker has ended but Redis still has. A new master, or a
        server that started from a snapshot, may lack the last writes, and no other worker would
        remove those entries while this one lives.

        ``live`` are the entries that were held at the reconnect. Those that were added since have
        an arrival number above ``before``, and are left alone too.
        """
        ended = [
            entry
            for entry in client.entries_of(self._worker)
            if entry not in live and _arrival_of(entry) < before
        ]
        acknowledged = set(self._acknowledged_lately.copy())
        client.remove(self._worker, [entry for entry in ended if entry in acknowledged])
        client.remove(self._worker, [each for each in ended if each not in acknowledged], "front")

    # In the thread that renews the lease

    def _lease_step(self) -> float:
        """Passes acknowledgements to the writer. If they are due, it also renews the lease, looks
        for dead workers, and restarts the visibility timeouts. Returns the seconds until the next
        step."""
        self._submit_acknowledged()
        client = self._lease_client.get()
        try:
            if self._recovery.is_due(holds_messages=bool(self._entries)):
                self._recovery.renew_and_check(client)
            refresh_at = self._refreshed_at + client.visibility_timeout / 3
            if self._entries and time.monotonic() >= refresh_at:
                self._refresh(client)
        except RedisError as error:
            self._failures.note("renew its lease or look for dead workers", error)
            self._recovery.note_outage()
        return _STEP_EVERY

    def _refresh(self, client: RegistryClient) -> None:
        """Restarts the visibility timeout of every held message. Once that is over, any worker's
        kombu would put the message back in its queue."""
        tags, now = list(self._entries), time.monotonic()
        for start in range(0, len(tags), BATCH):
            client.run("refresh", self._worker, time.time(), *tags[start : start + BATCH])
        self._refreshed_at = now


def _route_of(payload: Payload) -> list[str]:
    """The exchange and the routing key, which kombu stores after a message in ``unacked``, and by
    which it would restore the message."""
    delivery = payload["properties"]["delivery_info"]
    return [delivery["exchange"], delivery["routing_key"]]


def _arrival_of(entry: str) -> int:
    """The arrival number of one of this worker's entries, with which its delivery id ends."""
    return int(json.loads(entry)[3].rpartition(".")[2])
