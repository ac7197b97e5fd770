"""The interface of every broker, and the table of the messages that a worker holds."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, ParamSpec

from celery.bootsteps import RUN

from ...runtime import report
from ..patches import Patch, kombu_messages, mutexes, patches_of
from ..patches.kombu_messages import AckReceiver, KombuMessage
from .copies import MessageCopy
from .publisher import OnOutcome, Publisher

P = ParamSpec("P")

#: Says whether a message that has just arrived is one that the worker should hold.
ShouldHold = Callable[[KombuMessage], bool]
#: How a hold ends. "give_back" is the library's own return of a message. "reject" and "requeue" are
#: ``message.reject()`` without and with ``requeue``, and do what they do in plain Celery.
Ending = Literal["acknowledge", "give_back", "reject", "requeue"]

#: The channel of a message whose hold has ended. It ignores a late ``ack()`` or ``reject()``.
_ENDED = AckReceiver(lambda tag, ending: None)


class Broker:
    """A worker's side of its broker. This class itself is the plain path, which holds no message
    and is used for brokers such as SQS. Its subclasses for Redis and RabbitMQ hold messages.

    A message that ``should_hold`` accepts is held from its delivery until it is acknowledged,
    rejected or given back. Celery's own ``message.ack()`` and ``message.reject()`` end a hold too.
    Once a hold has ended, all of these do nothing, so that a late call cannot affect a new delivery
    of the same message.

    A bootstep that requires ``Tasks`` calls ``start``, ``stop`` and ``close``. Any thread or
    greenlet of the main process may call the rest, except a thread of ``threads.repeat``. A signal
    handler must first ask ``is_in_use``. A call from a pool's thread is carried out, in order, on
    the next turn of Celery's loop. None of these calls raises because the broker is down.
    """

    #: Whether this worker holds messages. A subclass that has to take the plain path sets it to
    #: False. Then only ``acknowledge`` and ``replace_with_copy`` act on newly delivered messages.
    #: On Redis each new connection can set it to True again, unless a patch has failed.
    holds = False
    _publisher_class = Publisher

    def __init__(self, consumer: Any, should_hold: ShouldHold) -> None:
        self._consumer, self._should_hold = consumer, should_hold
        self._publisher = self._publisher_class(consumer.app)
        #: The held messages by delivery tag, in the order of their arrival.
        self._held: dict[Any, KombuMessage] = {}
        self._channel: Any = None
        #: The channel of every held message, which turns its ``ack()`` into the end of its hold.
        self._ack_receiver = AckReceiver(self._end_by_tag)
        #: Guards this object and its channel. A thread that needs both takes the mutex of
        #: ``main/waiter_table.py`` first, so no code under this one may call into the line.
        self._mutex = threading.RLock()
        #: What other threads have asked for, and Celery's loop has yet to carry out.
        self._loop_calls: deque[Callable[[], None]] = deque()
        #: The id of the thread that runs Celery's loop. None from ``stop`` to the next ``start``.
        self._loop_thread: int | None = None
        self._patches = patches_of(consumer.controller)
        #: A patch that has failed would fail on the next connection too, so this is never reset.
        #: ``RedisBroker._connected`` reads it, so as not to try again.
        self._patch_has_failed = False
        self._apply(kombu_messages.check_message_class)
        self._apply(kombu_messages.notice_bypass, consumer, self._bypassed)

    # For the bootstep

    def start(self) -> None:
        """Call this from the step's ``start``. Celery has a new connection, and will consume next.
        A ``pause`` does not carry over from the connection before."""
        with self._mutex:
            tasks = self._consumer.task_consumer
            self._channel, self._loop_thread = tasks.channel, threading.get_ident()
            self._apply(kombu_messages.intercept_deliveries, tasks, self._deliver)
            self._connected()

    def stop(self, running: Iterable[KombuMessage] = ()) -> None:
        """Call this from the step's ``stop``. It gives back, in order, every held message except
        ``running``, which are the messages of the jobs that the pool has accepted. It takes no
        waiter out of its line, so the step closes the ``Line`` first.

        Celery stops the step when a connection is lost, and at a shutdown before the pool drains.
        From here on any thread sends its acknowledgement itself, since no loop runs any more.

        After a lost connection, ``running`` stay held on Redis, and take no prefetch slot of the
        next connection. RabbitMQ has already requeued them, so there they are no longer held, and
        copies of them will be delivered. ``RunningJobs.block_redeliveries`` makes those wait.
        """
        with self._mutex:
            if self._loop_thread is not None:
                self._loop_thread = None
                self._stop_fetching(lost=self._consumer.blueprint.state == RUN)
            self._run_loop_calls()
            kept = set(running)
            self._end([each for each in self._held.values() if each not in kept], "give_back")
        if self._consumer.blueprint.state != RUN:
            # Celery is about to use the connection without the mutex, as it stops its other steps.
            # The publisher's thread must not acknowledge the originals of copies at the same time.
            self._publisher.wait()

    def close(self) -> None:
        """Call this from the step's ``shutdown``, after the pool has drained. It gives back every
        message that is still held, and waits for the copies that are being published. That wait
        gives up after about six seconds without progress, and the broker then requeues their
        originals."""
        self.stop()
        self._publisher.wait()
        self._publisher.close()

    @contextmanager
    def acting_as_loop(self) -> Iterator[None]:
        """Lets the calling thread use the connection as if it were Celery's loop. It first sends a
        heartbeat, and makes the calls that were left for the loop. This is for the solo pool: the
        real loop must be inside a job, and stay there until the block ends."""
        with self._mutex:
            loop_thread, self._loop_thread = self._loop_thread, threading.get_ident()
            try:
                self._send_heartbeat()
                self._run_loop_calls()
                yield
            finally:
                self._loop_thread = loop_thread

    def is_in_use(self) -> bool:
        """Whether the calling thread is already inside a method of this object.
        ``SingletonStep`` asks this in a signal handler, which must then give nothing back."""
        return mutexes.is_held_by_this_thread(self._mutex)

    # For messages

    def has(self, message: KombuMessage) -> bool:
        """Whether the message is held. One from a fanout exchange on Redis never is, because it has
        no list to go back to. Nor is a delivery whose hold has ended, even if a later one with its
        tag is held."""
        return self._held.get(message.delivery_tag) is message

    def may_hold_until(
        self, message: KombuMessage, arrived_at: float, *, is_running: bool
    ) -> float:
        """The ``time.monotonic()`` until which a held message is safe from the broker's limits. Ask
        again at that time, as the answer can get later. Only RabbitMQ has such limits. On Redis the
        ``Registry`` keeps restarting the visibility timeout.

        After that time the caller must give back a waiting job's message, and must call
        ``replace_with_copy`` for a running job's.
        """
        return math.inf

    def free_prefetch_slot(self, message: KombuMessage) -> None:
        """Frees a held message's prefetch slot, so that the worker can fetch another in its place.
        A second call does nothing. It is used for waiters, and for running jobs without
        ``acks_late``.

        Celery's ``qos.value`` stays as it is. Do not call this for a message whose countdown still
        runs, as Celery has already raised that value for it. ``worker_disable_prefetch`` counts
        requests and not messages, so a waiting request must also leave ``state.reserved_requests``.
        """
        self._on_loop(lambda: self._set_slot(message, False) if self.has(message) else None)

    def take_prefetch_slot(self, message: KombuMessage) -> None:
        """Has a held message take a prefetch slot again, as a waiter's does when its turn has come.
        There is no need to before a hold ends.

        Where RabbitMQ's prefetch count applies to each subscription, the worker keeps the extra
        room that it has already asked for.
        """
        self._on_loop(lambda: self._set_slot(message, True) if self.has(message) else None)

    def can_drop_body(self, message: KombuMessage) -> bool:
        """False if the message can only be given back safely as a copy, which needs its body. That
        happens only on RabbitMQ. To save memory, ``Line`` then gives it back early: the copy that
        returns from the holding queue can have its body dropped."""
        return True

    def drop_body(self, message: KombuMessage) -> None:
        """Frees a held message's body, headers and properties. The broker still has them all.

        Every method here but ``replace_with_copy`` still works for the message. Celery's
        ``Request`` refers to all three as well, so the caller must let go of the request. The job
        can then start only after its message has been given back and delivered again.
        """
        if self.has(message):
            kombu_messages.drop_body(message, message.singleton_queue)

    def acknowledge(self, message: KombuMessage) -> None:
        """Removes the message from the broker, also during a shutdown, and also if it is not held.
        ``Request.acknowledge()`` leaves that to the loop, which does not run while the pool drains.
        The broker may not have the acknowledgement yet when this returns: see
        ``confirm_acknowledgements``.

        Still call ``Request.acknowledge()`` afterwards. It sends nothing more, but restores
        Celery's prefetch count after a reconnect.
        """
        self._on_loop(partial(self._acknowledge, message))

    def confirm_acknowledgements(self, then: Callable[[], None]) -> None:
        """Calls ``then``, in any thread, once the broker has carried out each ``acknowledge`` so
        far. It may never be called if the connection is lost first, or on the plain path.
        ``MarkerCleanup`` deletes those messages' markers in it, so too early a call could let a job
        run twice."""
        self._on_loop(partial(self._confirm, then))

    def give_back(self, messages: Iterable[KombuMessage]) -> None:
        """Has held messages delivered again, in the given order and ahead of their queues' backlog.

        This worker can get them again, unless it is paused. No lock or ticket changes here:
        ``Mover`` sees to those first. On RabbitMQ a message may go back as a copy, to the back of
        its holding queue or, if it has none, of its task queue.
        """
        self._on_loop(partial(self._end, list(messages), "give_back"))

    def send_to_back(self, messages: Iterable[KombuMessage]) -> None:
        """Gives messages back so that they are delivered after those of every earlier call of this
        method. ``Backlog`` returns its waiters in many parts by this, and they keep their order. On
        the plain path no message is held, so this does nothing."""
        self.give_back(messages)

    def pause(self) -> None:
        """Fetches nothing until ``resume``, not even what is given back after this call.

        Messages that were already on their way still arrive. So do those of an ``auto_delete``
        queue on RabbitMQ, which would be deleted if this worker stopped consuming it.

        It is used when a shutdown begins, and when a long solo job gives its waiters to idle
        workers. Acknowledgements go on.
        """
        self._on_loop(partial(self._set_paused, True))

    def resume(self) -> None:
        """Ends a ``pause``, after a long solo job. It does nothing without one, or after
        ``stop``."""
        self._on_loop(partial(self._set_paused, False))

    def replace_with_copy(
        self,
        message: KombuMessage,
        headers: Mapping[str, Any],
        then: OnOutcome,
        countdown: float = 0,
    ) -> None:
        """Publishes a copy of the message in the background, with ``headers`` merged in, and
        acknowledges the original once the broker has confirmed the copy.

        ``then`` is told whether the broker has. After a failure, a copy may arrive all the same.
        ``then`` mostly runs under the mutex. The one caller is ``republish``, for a job that must
        wait on the plain path, and for a running job that has passed ``may_hold_until``.
        """

        def on_outcome(is_confirmed: bool) -> None:
            """Runs by way of ``_on_loop``, once the publisher has had its answer or has failed."""
            if is_confirmed:
                self._acknowledge_copied(message)
            then(is_confirmed)

        if getattr(message, "singleton_queue", None) is None:  # There is no queue to publish to.
            then(False)
        else:
            self._publish(self._copy_of(message, headers, countdown), on_outcome)

    def end_copied_job(self, message: KombuMessage, *, is_over: bool) -> None:
        """Call it when a job leaves the pool whose message may have a copy. Only RabbitMQ does
        anything: it frees the prefetch slot that the job has kept. If this worker has kept the
        job's copy too, as in a shutdown, that is acknowledged if the job ``is_over``, and else
        given back. A copy anywhere else is left to the message's marker."""

    # What a subclass that holds messages fills in

    def _connected(self) -> None:
        """Sets up the new connection in ``self._channel``, before Celery consumes from it.
        ``start`` calls this under the mutex, for the first connection and for each later one."""

    def _send_heartbeat(self) -> None:
        """Keeps the connection open while a solo job keeps Celery's loop from doing so. Only AMQP
        needs that."""

    def _arrived(self, message: KombuMessage, queue: str) -> bool:
        """Is called for each delivery that needs an acknowledgement, and calls ``_hold`` if it
        ``_is_to_be_held``. It returns whether Celery is to be given the message now. After False,
        the subclass must itself pass the message on later, or end it."""
        return True

    def _set_slot(self, message: KombuMessage, takes_slot: bool) -> None:
        """Sets whether a held message counts against the prefetch count."""

    def _ended(self, messages: list[KombuMessage], ending: Ending) -> None:
        """Tells the broker how these holds have ended. The messages have left ``_held``, and
        Celery's own ``ack()`` no longer does anything for them. It runs under the mutex."""

    def _confirm(self, then: Callable[[], None]) -> None:
        """Carries out ``confirm_acknowledgements``."""

    def _copy_of(
        self, message: KombuMessage, headers: Mapping[str, Any], countdown: float
    ) -> MessageCopy:
        """The copy that ``replace_with_copy`` publishes."""
        return MessageCopy.of(message, message.singleton_queue, headers, countdown)

    def _acknowledge_copied(self, message: KombuMessage) -> None:
        """Acknowledges the original once the copy of ``replace_with_copy`` is confirmed."""
        self._acknowledge(message)

    def _set_paused(self, paused: bool) -> None:
        """Carries out ``pause`` and ``resume``."""

    def _stop_fetching(self, lost: bool) -> None:
        """The first part of ``stop``. At a shutdown it returns once no message is on its way to
        this worker. ``lost`` is true if there is no shutdown, and the connection is lost."""

    # The plain path

    def _apply(self, patch: Patch[P], *args: P.args, **kwargs: P.kwargs) -> bool:
        """Installs a patch. If that fails, it takes the plain path and returns False."""
        if self._patches.apply(patch, *args, **kwargs):
            return True
        self._patch_failed(patch, self._patches.failures[patch.name])
        return False

    def _patch_failed(self, patch: Patch[...], cause: str) -> None:
        """Takes the plain path for the rest of the worker's life."""
        self._patch_has_failed = True
        self._take_plain_path(patch.name, cause)

    def _take_plain_path(self, part: str, cause: str) -> None:
        """Holds no further message, and warns that this ``part`` of the worker cannot be used.
        Messages that are already held stay so. The warning is left out if the worker has already
        given one, for any part."""
        self.holds = False
        self._patches.failures.setdefault(part, cause)
        self._patches.warn_of_failures()

    def _bypassed(self, message: KombuMessage) -> None:
        """Celery is about to get a message that has not passed through ``_deliver``. So kombu has
        changed, and the worker takes the plain path for the rest of its life."""
        with self._mutex:
            tasks = self._consumer.task_consumer
            message.singleton_queue = kombu_messages.find_queue_of(tasks, message)
            self._patch_failed(
                kombu_messages.intercept_deliveries, "kombu delivers messages without calling it"
            )

    # The table of held messages

    def _deliver(self, to_celery: Callable[..., Any], queue: str, acks: bool, raw: Any) -> None:
        """Kombu calls this for each message of Celery's task consumer, in place of ``to_celery``.
        ``acks`` is false for a queue whose messages are never acknowledged, and so never held."""
        message = self._channel.message_to_python(raw)
        # On Redis a fanout queue has no list, so nothing can be given back or published to it.
        is_fanout = queue in getattr(self._channel, "active_fanout_queues", ())
        message.singleton_queue = None if is_fanout else queue
        with self._mutex:
            is_for_celery = not acks or self._arrived(message, queue)
            will_be_given_back = self._loop_thread is None and self.has(message)
        if is_for_celery and not will_be_given_back:
            to_celery(message)

    def _is_to_be_held(self, message: KombuMessage) -> bool:
        """Any message that arrives during ``stop`` is held, even an ordinary task's, so that
        ``stop`` gives it back in order with the rest."""
        return self.holds and (self._loop_thread is None or self._should_hold(message))

    def _hold(self, message: KombuMessage) -> None:
        """Enters a message in the table of held ones, and sends nothing to the broker."""
        # On Redis a message keeps its tag when it is delivered again, even to the same worker.
        if earlier := self._held.get(message.delivery_tag):
            self._forget(earlier)
        self._held[message.delivery_tag] = message
        kombu_messages.set_channel(message, self._ack_receiver)

    def _forget(self, message: KombuMessage) -> None:
        """Removes a message from the table of held ones, and sends nothing to the broker. From then
        on its ``ack()`` and ``reject()`` do nothing."""
        del self._held[message.delivery_tag]
        kombu_messages.set_channel(message, _ENDED)

    def _end(self, messages: list[KombuMessage], ending: Ending) -> None:
        """Ends the hold of each of these messages that is still held, and tells the broker. Any
        other is skipped, so only the first ending of a message counts."""
        if held := [message for message in dict.fromkeys(messages) if self.has(message)]:
            for message in held:
                self._forget(message)
            self._ended(held, ending)

    def _end_by_tag(self, tag: Any, ending: Ending) -> None:
        """Celery has called ``ack()`` or ``reject()`` on the held message with this tag, in any
        thread. The hold ends once ``_on_loop`` gets to it."""
        if message := self._held.get(tag):
            self._on_loop(partial(self._end, [message], ending))

    def _acknowledge(self, message: KombuMessage) -> None:
        """Carries out ``acknowledge``. It does nothing for a message whose hold has ended, or that
        has been acknowledged already."""
        if self.has(message):
            self._end([message], "acknowledge")
        elif message.channel is not _ENDED and not message.acknowledged:
            # The message is not held, as on the plain path, so kombu acknowledges it. Celery will
            # call its ``ack()`` too, which must then do nothing.
            message.ack_log_error(report.logger, self._consumer.connection_errors)
            kombu_messages.set_channel(message, _ENDED)
            kombu_messages.allow_another_ack(message)

    def _publish(self, copy: MessageCopy, then: OnOutcome) -> None:
        """Publishes the copy in the background. ``then`` is told by way of ``_on_loop`` whether the
        broker has confirmed it, and so runs under the mutex."""
        self._publisher.publish(copy, lambda outcome: self._on_loop(partial(then, outcome)))

    def _on_loop(self, call: Callable[[], None]) -> None:
        """Makes the call under the mutex, after all earlier ones. While Celery's event loop runs in
        another thread, the call is left to that thread: an AMQP connection is not safe for threads,
        and a loop that sleeps would not notice a freed prefetch slot. Where no event loop runs, as
        under gevent or after ``stop``, the calling thread makes the call at once."""
        with self._mutex:
            self._loop_calls.append(call)
            if self._consumer.hub and self._loop_thread not in (None, threading.get_ident()):
                self._consumer.hub.call_soon(self._run_loop_calls)
            else:
                self._run_loop_calls()

    def _run_loop_calls(self) -> None:
        """Makes the calls that ``_on_loop`` has queued, oldest first. Celery's loop runs this, and
        so do ``stop``, ``acting_as_loop``, and any thread where there is no loop to wait for."""
        with self._mutex:
            while self._loop_calls:
                self._loop_calls.popleft()()
