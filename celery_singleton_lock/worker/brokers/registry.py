"""Which worker holds which message of a Redis broker, so that a dead one's can be given back.

Its keys lie beside kombu's, and are named after ``unacked_key``. So they share that key's hash tag,
and an ACL pattern such as ``~unacked*`` covers them. A worker that holds nothing has none. Only the
bell expires, so no ``volatile-*`` policy evicts the rest; recovery deletes a dead worker's.

    unacked.holders         sorted set: holder -> its deadline, in ms of the server's clock
    unacked.held.<holder>   sorted set: entry -> the order of arrival
    unacked.latest          hash: delivery tag -> the id of the delivery that filed it last
    unacked.bell.<id>       list: one worker's BRPOP waits on it too, so a push to it ends that

A holder is "<random id> <worker name>". An entry is a JSON list: the delivery tag, the key of the
message's queue, how many bytes follow the message in its field of ``unacked``, and an id that is
new for each delivery. So a late or repeated write cannot touch a later delivery of the message.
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

from ...runtime import report, threads
from .recovery import OVERDUE_FOR, Recovery
from .registry_client import BATCH, FailureLog, Place, RegistryClient, ThreadsClient
from .registry_writer import Writer

#: Seconds between the turns of the thread that renews the lease. Most of them send nothing.
_TURN = 0.2
#: Seconds for which that thread waits for Redis. When a silent outage ends, it must be back before
#: other workers have seen this one overdue for long enough.
_TIMEOUT = 0.75 * OVERDUE_FOR
#: Seconds for which the bell outlasts a worker that dies before it has heard it.
_BELL_LASTS = 10

#: A message as it lies in a queue, decoded from JSON.
Payload = dict[str, Any]


class _Entry(NamedTuple):
    text: str
    arrival: int


class Registry:
    """One worker's entries. The callers of its methods must take turns.

    Only ``check``, ``add`` and ``push_back`` wait for Redis. They use the pool of kombu's channel,
    and the last two stand in for a request that kombu would make. A ``Writer`` makes the rest.
    """

    def __init__(self, name: str, lease: float, on_recovered: Callable[[str, int], None]) -> None:
        self._id = uuid.uuid4().hex
        self._holder, self._lease = f"{self._id} {name}", lease
        #: The bell's name, as kombu would give a queue's.
        self.bell = ""
        self._entries: dict[str, _Entry] = {}  # by tag
        self._arrivals = count()
        #: Entries that are acknowledged with the next delivery, or at the thread's next turn.
        self._acknowledged: set[str] = set()
        #: The last entries that were acknowledged, in case a failover brings them back.
        self._acknowledged_lately: deque[str] = deque(maxlen=BATCH)
        self._failures = FailureLog()
        self._client: RegistryClient
        self._writer = Writer(self._failures)
        self._started = self._closed = False
        # The rest belongs to the thread that renews the lease.
        self._threads_client = ThreadsClient(_TIMEOUT)
        self._recovery = Recovery(self._holder, lease, on_recovered)
        self._refreshed_at = 0.0

    # Connections

    def check(self, channel: Any, queues: Iterable[str]) -> None:
        """Raises ``ResponseError`` if the server would refuse the scripts for these queues."""
        client = RegistryClient(channel, channel.pool)
        lists = [client.key(name) for name in (self._bell_of(channel), *queues)]
        client.run("check", self._holder, lists=lists)

    def connect(self, channel: Any) -> None:
        """Call this for each connection, since kombu may have failed over to another server."""
        self.bell = self._bell_of(channel)
        self._client = RegistryClient(channel, channel.pool)
        self._threads_client.follow(channel)
        self._writer.connect(channel)
        if self._started:
            self._submit_acknowledged()
            live = {entry.text for entry in self._entries.values()}
            write = partial(self._repeat_lost_writes, live, next(self._arrivals))
            self._writer.submit("look for writes that were lost", write)
        else:
            self._started = True
            disconnect = self._threads_client.disconnect
            threads.repeat(self._turn, lambda: self._closed, name="broker-lease", then=disconnect)

    def lose_connection(self, held: Mapping[str, Payload]) -> None:
        """The server may come back without these messages. Then this worker has the only copies."""
        if self._started:
            # The writer's own connection may still lead to a master that Sentinel has replaced.
            self._writer.submit("reconnect", RegistryClient.disconnect)
        for tag, payload in held.items():
            write = partial(self._write_entry, self._entries[tag], payload, only_if_missing=True)
            self._writer.submit("file a message again", write)

    def flush(self) -> None:
        """Waits for all writes so far, unless Redis cannot be reached."""
        self._submit_acknowledged()
        self._writer.flush()

    def close(self) -> None:
        if self._started and not self._closed:
            self.flush()
            self._closed = True
            if undone := self._writer.close():
                text = (
                    "This worker ends, and could not %s on the Redis broker. Another worker "
                    "will give back the messages that Redis still has on file for it."
                )
                report.log(logging.ERROR, "broker_writes_dropped", text, " or ".join(undone))

    # Messages

    def add(self, payload: Payload, queue: str) -> None:
        """Writes what kombu writes at a delivery, and the entry, in the same one request.

        If that raises, the caller must still end the entry: the write may have been made.
        """
        properties, arrival = payload["properties"], next(self._arrivals)
        tag, delivery_id = properties["delivery_tag"], f"{self._id[:12]}.{arrival}"
        if tag in self._entries:  # The message has been delivered to this worker twice.
            self.acknowledge([tag])
        tail = len(dumps([0, *_route_of(payload)])) - len("[0")
        text = json.dumps([tag, self._client.key(queue), tail, delivery_id])
        entry = self._entries[tag] = _Entry(text, arrival)
        # An acknowledgement must not overtake a pending write that files its message again.
        acknowledged = list(self._acknowledged)[:BATCH] if self._writer.is_idle() else []
        try:
            self._write_entry(entry, payload, self._client, acknowledged=acknowledged)
        except RedisError as error:
            self._failures.note("file a message", error)
            raise
        self._acknowledged.difference_update(acknowledged)

    def acknowledge(self, tags: Sequence[str]) -> None:
        """It is sent within a turn, and mostly with the next delivery, which saves a request for
        each job. If this worker dies first, the message comes back as a copy of one that is over.
        """
        entries = [self._entries.pop(tag).text for tag in tags]
        self._acknowledged_lately.extend(entries)
        self._acknowledged.update(entries)

    def confirm(self, then: Callable[[], None]) -> None:
        """Calls ``then``, from any thread, once Redis has every acknowledgement so far."""
        if self._started:
            self._submit_acknowledged()
            self._writer.submit("acknowledge messages", lambda _: threads.log_errors(then))
        else:
            then()

    def abandon(self, tag: str) -> None:
        """Forgets the entry of an ``add`` that Redis refused, and writes nothing."""
        del self._entries[tag]

    def give_back(self, messages: Mapping[str, Payload | None], place: Place) -> None:
        """Returns messages to their queues. They are given by tag, with None for a dropped body."""
        entries = [(self._entries.pop(tag), payload) for tag, payload in messages.items()]
        tries = count()

        def write(client: RegistryClient) -> None:
            if next(tries):  # The try before has failed, and the server may have come back empty.
                for entry, payload in entries:
                    if payload:
                        self._write_entry(entry, payload, client, only_if_missing=True)
            client.remove(self._holder, [entry.text for entry, _ in entries], place)

        self._writer.submit("give messages back", write)

    def push_back(self, payload: Payload, queue: str) -> None:
        """Returns a message that was popped and not filed to the front of its queue, unchanged."""
        key, text = self._client.key(queue), dumps(payload)

        def write(client: RegistryClient) -> None:
            client.run("push", self._holder, text, lists=[key])

        try:
            write(self._client)
        except RedisError as error:
            self._failures.note("put a message back", error)
            self._writer.submit("put a message back", write)

    def ring(self) -> None:
        """Ends a BRPOP that waits on the bell, before any later write reaches Redis."""
        key = self._client.key(self.bell)
        self._writer.submit(
            "stop fetching",
            lambda client: client.run("push", self._holder, "{}", _BELL_LASTS, lists=[key]),
        )

    def _bell_of(self, channel: Any) -> str:
        return f"{channel.unacked_key}.bell.{self._id}"

    def _write_entry(
        self,
        entry: _Entry,
        payload: Payload,
        client: RegistryClient,
        only_if_missing: bool = False,
        acknowledged: Sequence[str] = (),
    ) -> None:
        properties = payload["properties"]
        # It is marked in advance, so that the script that gives it back need not parse it.
        marked = properties | {"delivery_info": properties["delivery_info"] | {"redelivered": True}}
        field = dumps([payload | {"properties": marked}, *_route_of(payload)])
        args = (self._lease * 1000, *entry, time.time(), field, int(only_if_missing))
        client.run("add", self._holder, *args, *acknowledged)

    def _submit_acknowledged(self) -> None:
        """Two threads may both submit an entry, which does no harm. But it is always in the set or
        with the writer until Redis has it, which ``confirm`` relies on."""
        if entries := list(self._acknowledged):
            write = partial(RegistryClient.remove, holder=self._holder, entries=entries)
            self._writer.submit("acknowledge messages", write)
            self._acknowledged.difference_update(entries)

    def _repeat_lost_writes(self, live: set[str], before: int, client: RegistryClient) -> None:
        """A new master, or a server that started from a snapshot, may lack this worker's last
        writes. Entries that it has ended are then back, and nobody else would remove them."""
        ended = [
            entry
            for entry in client.entries_of(self._holder)
            if entry not in live and _arrival_of(entry) < before
        ]
        acknowledged = set(self._acknowledged_lately.copy())
        client.remove(self._holder, [entry for entry in ended if entry in acknowledged])
        client.remove(self._holder, [each for each in ended if each not in acknowledged], "front")

    # In the thread that renews the lease

    def _turn(self) -> float:
        self._submit_acknowledged()
        client = self._threads_client.get()
        try:
            if self._recovery.is_due(holds_messages=bool(self._entries)):
                self._recovery.look(client)
            refresh_at = self._refreshed_at + client.visibility_timeout / 3
            if self._entries and time.monotonic() >= refresh_at:
                self._refresh(client)
        except RedisError as error:
            self._failures.note("renew its lease or look for dead workers", error)
            self._recovery.note_outage()
        return _TURN

    def _refresh(self, client: RegistryClient) -> None:
        """Keeps kombu from restoring the messages once their visibility timeout is over."""
        tags, now = list(self._entries), time.monotonic()
        for start in range(0, len(tags), BATCH):
            client.run("refresh", self._holder, time.time(), *tags[start : start + BATCH])
        self._refreshed_at = now


def _route_of(payload: Payload) -> list[str]:
    delivery = payload["properties"]["delivery_info"]
    return [delivery["exchange"], delivery["routing_key"]]


def _arrival_of(entry: str) -> int:
    return int(json.loads(entry)[3].rpartition(".")[2])
