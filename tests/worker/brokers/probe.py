"""A bootstep that uses a ``Broker`` as the library does, with no locks, and obeys the test."""

from celery import bootsteps, shared_task, signals
from celery.worker import state
from celery.worker.control import inspect_command
from celery.worker.request import Request

from celery_singleton_lock.runtime import report
from celery_singleton_lock.worker.brokers import broker_of
from celery_singleton_lock.worker.patches import pool as pool_patches
from tests.support import TIMEOUT, journal, wait_until

SETTINGS = {"imports": [__name__]}


class Probe(bootsteps.StartStopStep):
    """Sets aside each ``waiter``, which never runs, and each ``job``, which does."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    here = None

    def __init__(self, consumer, **kwargs):
        super().__init__(consumer, **kwargs)
        Probe.here, self.conf = self, consumer.app.conf
        self.arrivals, self.messages, self.jobs, self.copies = [], {}, [], []
        self.confirmations = []
        self.broker = broker_of(
            consumer,
            lambda message: message.headers.get("task") in (waiter.name, job.name),
            lease=self.conf.get("probe_lease", 60),
            on_recovered=lambda name, count: report.log(30, "recovered", "", who=name, count=count),
        )
        self.to_pool, consumer.on_task_request = consumer.on_task_request, self.admit
        if pool_patches.kind_of(consumer.pool) == "prefork":
            pool_patches.remember_sent_jobs.install(consumer.pool, lambda request: True)

    def admit(self, request):
        if request.name == plain.name:
            return self.to_pool(request)
        self.arrivals.append(request.id)
        self.messages[request.id] = request.message
        self.broker.free_prefetch_slot(request.message)
        if request.name == job.name:
            self.jobs.append(request.message)
            return self.to_pool(request)
        state.task_ready(request)
        if not self.conf.get("probe_keeps_bodies"):
            self.broker.drop_body(request.message)
        return None

    def start(self, consumer):
        self.broker.start()

    def stop(self, consumer):
        if self.conf.get("probe_gives_back_first"):
            self.broker.give_back(self.messages.values())
        self.broker.stop(running=self.jobs)

    def shutdown(self, consumer):
        self.broker.close()


class JobRequest(Request):
    def acknowledge(self):
        Probe.here.broker.acknowledge(self.message)
        super().acknowledge()


@shared_task
def waiter(*args):
    raise AssertionError("a waiter stays in the main process")


@shared_task(acks_late=True, Request=JobRequest)
def job(gate):
    journal.work(gate, gate=gate)


@shared_task(acks_late=True)
def plain(gate=None):
    journal.work("plain", gate=gate)


@signals.worker_init.connect
def install(sender, **_):
    if __name__ in sender.app.conf.imports:
        sender.app.steps["consumer"].add(Probe)


@inspect_command()
def drive(panel, action, ids=(), **options):
    probe = Probe.here
    messages = [probe.messages[each] for each in ids]
    if action == "arrivals":
        return probe.arrivals
    if action == "prefetch_count":
        return panel.consumer.qos.value
    if action == "give_back":
        return probe.broker.give_back(messages)
    if action == "requeue":
        return [message.requeue() for message in messages]
    if action == "replace_with_copy":
        return probe.broker.replace_with_copy(*messages, then=probe.copies.append, **options)
    if action == "copies":
        return probe.copies
    if action == "confirm":
        return probe.broker.confirm_acknowledgements(lambda: probe.confirmations.append(True))
    if action == "confirmations":
        return probe.confirmations
    if action == "plans_an_adjustment":
        return probe.broker._window._is_adjustment_planned
    method = getattr(probe.broker, action)
    return [method(message, **options) for message in messages] if ids else method()


def wait_for_pong(worker):
    """A worker that has said "ready" may not yet listen for commands."""
    wait_until(lambda: worker.app.control.ping([worker.hostname()]), "a pong", timeout=TIMEOUT)


def ask(worker, action, *ids, **options):
    wait_for_pong(worker)
    arguments = {"action": action, "ids": ids, **options}
    (reply,) = worker.app.control.broadcast(
        "drive", arguments, destination=[worker.hostname()], reply=True, timeout=TIMEOUT
    )
    (answer,) = reply.values()
    assert not isinstance(answer, dict), answer
    return answer


def wait_for_the_broker(worker):
    """Until the broker has carried out every request that the worker has sent without waiting."""
    before = len(ask(worker, "confirmations"))
    ask(worker, "confirm")
    wait_until(lambda: ask(worker, "confirmations")[before:], "the broker's answer")


def pause(worker):
    """RabbitMQ goes on delivering until it has handled the worker's cancellations."""
    ask(worker, "pause")
    wait_for_the_broker(worker)


def arrivals(worker, count):
    """The ids of the waiters and jobs that the worker got, once there are ``count``."""
    wait_until(
        lambda: len(ask(worker, "arrivals")) >= count,
        f"{count} arrivals",
        timeout=TIMEOUT,
        interval=0.05,
    )
    return ask(worker, "arrivals")


def replace_with_copy(worker, task_id, headers=None, **options):
    """Returns whether the broker has confirmed the copy."""
    before = len(ask(worker, "copies"))
    ask(worker, "replace_with_copy", task_id, headers=headers or {}, **options)
    return wait_until(lambda: ask(worker, "copies")[before:], "the broker's answer")[0]


def send_waiters(count, *args, **options):
    ids = [f"w{number}" for number in range(count)]
    for each in ids:
        waiter.apply_async(args, task_id=each, ignore_result=True, **options)
    return ids
