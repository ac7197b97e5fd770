"""The interface of every broker, and the table of the messages that a worker holds."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Literal

import kombu
from celery.bootsteps import RUN

from ...runtime import report
from .copies import Copy
from .publisher import OnOutcome, Publisher

#: A ``kombu.Message``.
Message = Any
Covers = Callable[[Message], bool]
#: How a hold ends. "reject" and "requeue" are Celery's, and mean what they mean without us.
Ending = Literal["acknowledge", "give_back", "reject", "requeue"]


class Broker:
    """A worker's side of its broker. This class itself is for those that hold nothing, like SQS.

    A covered message is *held* from its delivery until it is acknowledged, rejected or given back.
    Celery's own ``message.ack()`` and ``message.reject()`` end a hold too. Once a hold has ended,
    all of these do nothing, so a late one cannot hit a new delivery of the same message.

    A bootstep that requires ``Tasks`` calls ``start``, ``stop`` and ``close``. Any thread or
    greenlet of the main process may call the rest, except a signal handler and a thread of
    ``threads.repeat``. What a pool's thread asks for is done in order on the loop's next turn.
    Nothing raises because the broker is down.
    """

    #: Whether messages can wait here. If not, only ``acknowledge`` and ``replace_with_copy`` act.
    holds = False
    _publisher_class = Publisher

    def __init__(self, consumer: Any, covers: Covers) -> None:
        self._consumer, self._covers = consumer, covers
        self._publisher = self._publisher_class(consumer.app)
        #: By delivery tag, in the order of arrival.
        self._held: dict[Any, Message] = {}
        self._channel: Any = None
        self._proxy = ChannelProxy(self._end_by_tag)
        self._mutex = threading.RLock()
        self._errands: deque[Callable[[], None]] = deque()
        #: The thread of Celery's loop. None from ``stop`` to the next ``start``.
        self._loop_thread: int | None = None

    @classmethod
    def unsupported(cls, consumer: Any) -> str | None:
        """Why this class cannot hold the messages of that consumer, or None if it can."""
        return None

    # For the bootstep

    def start(self) -> None:
        """Call from the step's ``start``: there is a new connection, which is not paused."""
        with self._mutex:
            self._channel = channel = self._consumer.task_consumer.channel
            self._loop_thread = threading.get_ident()
            channel.basic_consume = partial(self._consume, channel.basic_consume)
            # Messages are converted on arrival here, and kombu would convert them a second time.
            convert = channel.message_to_python
            channel.message_to_python = lambda raw: (
                raw if isinstance(raw, kombu.Message) else convert(raw)
            )
            self._connected()

    def stop(self, running: Iterable[Message] = ()) -> None:
        """Call from the step's ``stop``. Gives back every held message but ``running``, in order.

        Celery calls that step when a connection is lost, and at a shutdown before the pool drains.
        From here on an acknowledgement is sent at once, since no loop runs during the drain.

        After a lost connection, ``running`` stay held on Redis and take no room in the next
        window. RabbitMQ has already requeued them: they are no longer held, and copies will come.
        Beware that ``pool.flush()`` has just made prefork forget jobs that still run: on Celery 5.5
        all, and later those not yet accepted. Their requests never hear of their end.
        """
        with self._mutex:
            if self._loop_thread is not None:
                self._loop_thread = None
                self._stop_fetching(lost=self._consumer.blueprint.state == RUN)
            self._run_errands()
            kept = set(running)
            self._end([each for each in self._held.values() if each not in kept], "give_back")

    def close(self) -> None:
        """Call from the step's ``shutdown``, which follows the drain. Gives back what is left."""
        self.stop()
        self._publisher.wait()
        self._publisher.close()

    @contextmanager
    def away_from_the_loop(self) -> Iterator[None]:
        """Lets this thread act for the loop, which must be parked in a job all the while."""
        with self._mutex:
            loop_thread, self._loop_thread = self._loop_thread, threading.get_ident()
            try:
                self._show_life()
                self._run_errands()
                yield
            finally:
                self._loop_thread = loop_thread

    # For messages

    def is_in_use(self) -> bool:
        """Whether this thread is in the middle of a call here, which a signal has interrupted."""
        return bool(self._mutex._is_owned())  # type: ignore[attr-defined]

    def has(self, message: Message) -> bool:
        """Whether it is held. A covered one never is if it came from a Redis ``Broadcast``."""
        return self._held.get(message.delivery_tag) is message

    def may_hold_until(self, message: Message, arrived_at: float) -> float:
        """Until when a held message may stay, by ``time.monotonic()``. The answer can get later.

        After that, give back a waiting one. For a running job's, call ``replace_with_copy``.
        """
        return math.inf

    def set_aside(self, message: Message) -> None:
        """From now on it takes no room in the prefetch window. Saying so twice does no harm.

        Celery's ``qos.value`` stays as it is. So do not set aside a message whose countdown still
        runs, as Celery has made room for that. ``worker_disable_prefetch`` counts requests, not
        messages: a waiter must also leave ``state.reserved_requests``.
        """
        self._on_loop(lambda: self._move(message, aside=True) if self.has(message) else None)

    def take_up(self, message: Message) -> None:
        """Undoes ``set_aside``. There is no need to before a hold ends.

        With per-consumer prefetch, the room that was made for it is not taken away again.
        """
        self._on_loop(lambda: self._move(message, aside=False) if self.has(message) else None)

    def can_drop_body(self, message: Message) -> bool:
        """False if it would need its body to be given back safely. Give it back instead: it then
        returns as a message that does not."""
        return True

    def drop_body(self, message: Message) -> None:
        """Frees a held message's body, headers and properties. The broker still has them all.

        It can then do everything but ``replace_with_copy``. Celery's ``Request`` has references of
        its own to all three, so let go of that.
        """
        if self.has(message):
            message.body = message._decoded_cache = None
            message.headers = message.properties = message.delivery_info = None
            message.content_type = message.content_encoding = None
            message.__dict__ = _without_body(message.singleton_queue)

    def acknowledge(self, message: Message) -> None:
        """Removes it from the broker. ``Request.acknowledge()`` can wait for the end of a drain.

        Still call that afterwards: it is what restores Celery's prefetch count after a reconnect.
        """
        self._on_loop(partial(self._acknowledge, message))

    def confirm_acknowledgements(self, then: Callable[[], None]) -> None:
        """Calls ``then``, in any thread, once the broker has carried out each ``acknowledge`` so
        far. If the connection is lost first, it may never be called."""
        self._on_loop(partial(self._confirm, then))

    def give_back(self, messages: Iterable[Message]) -> None:
        """Has held messages delivered again, in the given order and ahead of their queues' backlog.

        This worker can get them again, unless it is paused.
        """
        self._on_loop(partial(self._end, list(messages), "give_back"))

    def send_to_back(self, messages: Iterable[Message]) -> None:
        """Gives messages back so that they are delivered after those of every earlier call here.

        A backlog that is returned in many parts thus keeps its order.
        """
        self.give_back(messages)

    def pause(self) -> None:
        """Fetches nothing until ``resume``, not even what is given back after this call.

        Messages that were already on their way still arrive. So do those of a queue that RabbitMQ
        would delete with its last consumer.
        """
        self._on_loop(partial(self._set_paused, True))

    def resume(self) -> None:
        self._on_loop(partial(self._set_paused, False))

    def replace_with_copy(
        self, message: Message, headers: Mapping[str, Any], then: OnOutcome, countdown: float = 0
    ) -> None:
        """Publishes a copy of a covered message in the background, with ``headers`` merged in, and
        acknowledges the original once the broker has confirmed the copy.

        ``then`` hears whether it has. After a failure, a copy may arrive all the same.
        """

        def conclude(is_confirmed: bool) -> None:
            if is_confirmed:
                self._acknowledge_copied(message)
            then(is_confirmed)

        if message.singleton_queue is None:
            then(False)
        else:
            self._publish(self._copy_of(message, headers, countdown), conclude)

    # What a broker that holds messages fills in. Each runs under the mutex.

    def _connected(self) -> None:
        pass

    def _show_life(self) -> None:
        pass

    def _arrived(self, message: Message, queue: str, wanted: bool) -> bool:
        """Sees each delivery, and calls ``_hold`` if ``wanted``. False keeps it from Celery."""
        return True

    def _move(self, message: Message, aside: bool) -> None:
        pass

    def _ended(self, messages: list[Message], ending: Ending) -> None:
        pass

    def _confirm(self, then: Callable[[], None]) -> None:
        pass

    def _copy_of(self, message: Message, headers: Mapping[str, Any], countdown: float) -> Copy:
        return Copy.of(message, message.singleton_queue, headers, countdown)

    def _acknowledge_copied(self, message: Message) -> None:
        self._acknowledge(message)

    def _set_paused(self, paused: bool) -> None:
        pass

    def _stop_fetching(self, lost: bool) -> None:
        """Unless the connection is lost, this returns once no message is on its way."""

    # The table

    def _consume(self, basic_consume: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Only here is it known which queue a message comes from."""
        if (callback := options.get("callback")) == self._consumer.task_consumer._receive_callback:
            options["callback"] = partial(
                self._deliver, callback, options["queue"], not options["no_ack"]
            )
        return basic_consume(*args, **options)

    def _deliver(self, to_celery: Callable[..., Any], queue: str, acks: bool, raw: Any) -> None:
        message = self._channel.message_to_python(raw)
        is_fanout = queue in getattr(self._channel, "active_fanout_queues", ())
        message.singleton_queue = None if is_fanout else queue  # On Redis that has no list.
        with self._mutex:
            passes = not acks or self._arrived(message, queue, self._wants(message))
            too_late = self._loop_thread is None and self.has(message)
        if passes and not too_late:
            to_celery(message)

    def _wants(self, message: Message) -> bool:
        """Whatever arrives during ``stop`` is held too, to be given back with the rest."""
        return self._loop_thread is None or self._covers(message)

    def _hold(self, message: Message) -> None:
        if earlier := self._held.get(message.delivery_tag):  # Redis keeps a tag at redelivery.
            self._forget(earlier)
        self._held[message.delivery_tag] = message
        message.channel = self._proxy

    def _forget(self, message: Message) -> None:
        del self._held[message.delivery_tag]
        message.channel = _ENDED

    def _end(self, messages: list[Message], ending: Ending) -> None:
        if held := [message for message in dict.fromkeys(messages) if self.has(message)]:
            for message in held:
                self._forget(message)
            self._ended(held, ending)

    def _end_by_tag(self, tag: Any, ending: Ending) -> None:
        if message := self._held.get(tag):
            self._on_loop(partial(self._end, [message], ending))

    def _acknowledge(self, message: Message) -> None:
        if self.has(message):
            self._end([message], "acknowledge")
        elif message.channel is not _ENDED and not message.acknowledged:  # It was never held.
            message.ack_log_error(report.logger, self._consumer.connection_errors)
            message.channel, message._state = _ENDED, "RECEIVED"  # Celery may acknowledge it too.

    def _publish(self, copy: Copy, then: OnOutcome) -> None:
        self._publisher.publish(copy, lambda outcome: self._on_loop(partial(then, outcome)))

    def _on_loop(self, errand: Callable[[], None]) -> None:
        """An AMQP connection is not safe for threads, and the loop has to notice new room."""
        with self._mutex:
            self._errands.append(errand)
            if self._consumer.hub and self._loop_thread not in (None, threading.get_ident()):
                self._consumer.hub.call_soon(self._run_errands)
            else:
                self._run_errands()

    def _run_errands(self) -> None:
        with self._mutex:
            while self._errands:
                self._errands.popleft()()


@cache
def _without_body(queue: str) -> dict[str, Any]:
    """The attributes that are left of each such message of that queue, and no longer change."""
    return {"_raw": None, "singleton_queue": queue}


class ChannelProxy:
    """Takes the place of a held message's channel, to get its ``ack()`` and ``reject()``."""

    no_ack_consumers = None

    def __init__(self, end: Callable[[Any, Ending], None]) -> None:
        self._end = end

    def basic_ack(self, tag: Any, multiple: bool = False) -> None:
        self._end(tag, "acknowledge")

    def basic_reject(self, tag: Any, requeue: bool = False) -> None:
        self._end(tag, "requeue" if requeue else "reject")


_ENDED = ChannelProxy(lambda tag, ending: None)
