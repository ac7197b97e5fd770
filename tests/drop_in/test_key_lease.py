"""Whose key a lease changes. Each body runs in this process, through a worker's tracer."""

import time
import uuid

import pytest
from celery import Celery
from celery.app.task import Context
from celery.app.trace import build_tracer
from celery.exceptions import Ignore, SoftTimeLimitExceeded
from redis.backoff import NoBackoff
from redis.retry import Retry

from celery_singleton_lock.drop_in import backup_renewal, key_lease, main_process
from harness import Proxy, wait_until
from tests.drop_in.tasks import LIBRARIES, base_of, once_setting
from tests.support import TIMEOUT

LEASE = 0.5
#: For a test that waits for a lease to pass, in code that the two libraries share.
one_library = pytest.mark.parametrize("make", ["singleton"], indirect=True)


@pytest.fixture
def server(shared_server):
    return shared_server


@pytest.fixture
def client(server):
    server.client.flushall()
    return server.client


@pytest.fixture(params=LIBRARIES)
def make(request, server):
    """Makes a task whose every call has the key "key"."""

    def make(body, lease=LEASE, **options):
        app = Celery(broker="memory://", set_as_current=False)
        app.conf.update(
            ONCE=once_setting(server.url),
            singleton_backend_url=server.url,
            singleton_lock_ttl=lease,
        )
        options |= dict.fromkeys(["get_key", "generate_lock"], lambda *_: "key")
        base = base_of("new", request.param)
        return app.task(name="f", base=base, shared=False, lazy=False, **options)(body)

    return make


@pytest.fixture
def skip_ahead(monkeypatch):
    """Moves the leases' clock on by some seconds. Redis's clock does not follow."""
    skips = []
    for module in (key_lease, backup_renewal):
        monkeypatch.setattr(module, "monotonic", lambda: time.monotonic() + sum(skips))
    return skips.append


def run(task, task_id):
    return build_tracer(task.name, task, app=task.app)(task_id, [], {}, {"id": task_id})


def wait_for_no_key(client):
    wait_until(lambda: not client.exists("key"), "the key to go", timeout=5)


@one_library
def test_a_later_calls_key_is_not_renewed(make, client, skip_ahead):
    def left_after_a_renewal(value):
        client.set("key", value, ex=100)
        skip_ahead(201)
        task.request.singleton_key_lease.step_if_due()  # Its thread may have been first.
        return client.ttl("key")

    def body():
        assert left_after_a_renewal(task.request.id) > 500
        return left_after_a_renewal(str(uuid.uuid4()))  # as after release_lock() and another call

    task = make(body, lease=600)

    assert 0 < run(task, task.delay().id).retval <= 100


def test_a_message_that_finds_another_calls_key_leaves_its_timeout(make, client):
    """If this worker were killed, a shortened key would lapse under the other job."""

    def body():
        return client.ttl("key")

    task = make(body, once={"timeout": 600}, lock_expiry=600)
    task.delay()

    assert run(task, str(uuid.uuid4())).retval > 500
    assert not client.exists("key")  # The other library deletes it too.


@pytest.mark.parametrize("action", ["_extend", "_let_lapse", "_delete"])
@pytest.mark.parametrize("left", [20, 600])
def test_the_main_process_leaves_another_calls_key_alone(make, client, action, left):
    def body(): ...

    task = make(body, lease=60, acks_late=True)
    client.set("key", str(uuid.uuid4()), ex=left)

    getattr(main_process, action)(task, Context(id=str(uuid.uuid4()), args=[], kwargs={}))

    assert left - 10 < client.ttl("key") <= left


def test_a_call_between_the_end_of_a_body_and_its_hook_keeps_its_key(make, client, monkeypatch):
    """A key whose timeout has passed goes with the body, and Celery stores the result next."""

    def body(): ...

    task, later = make(body, lease=60), []
    monkeypatch.setattr(task.backend, "mark_as_done", lambda *_: later.append(task.delay().id))

    run(task, str(uuid.uuid4()))

    assert [client.get("key")] == later


def test_a_soft_time_limit_as_the_body_returns_ends_the_lease(make, client, monkeypatch):
    def body(): ...

    def interrupted(lease):
        monkeypatch.undo()
        raise SoftTimeLimitExceeded

    quiet = dict.fromkeys(["after_return", "on_failure"], lambda *_: None)
    task = make(body, lease=60, once={"timeout": 600}, lock_expiry=600, **quiet)
    monkeypatch.setattr(key_lease.KeyLease, "end", interrupted)

    run(task, task.delay().id)

    assert client.ttl("key") > 500


@one_library
def test_a_body_keeps_its_key_while_the_backends_connection_is_silent(
    make, client, server, skip_ahead
):
    def body():
        silence = proxy.drop_reply(b"EVAL", hang=True)
        try:
            skip_ahead(201)  # The usual renewal is due after a third of the lease.
            assert silence.wait(TIMEOUT)
            client.expire("key", 100)
            skip_ahead(200)
            wait_until(lambda: client.ttl("key") > 500, "a renewal on another connection")
            return "renewed"
        finally:
            proxy.cut()

    task = make(body, lease=600)
    with Proxy(server.port) as proxy:
        # The backend's own client must not give up on the silent connection and renew after all.
        task.app.conf.singleton_backend_url = f"{proxy.url}?socket_timeout=600"

        assert run(task, task.delay().id).retval == "renewed"


@one_library
def test_a_worker_that_is_back_does_not_set_the_key_of_a_job_that_it_has_left(make, client, server):
    """The job's retry may have run and deleted the key, and nobody would delete it again."""

    def body():
        proxy.refuse()
        wait_for_no_key(client)
        raise Ignore

    task = make(body)
    with Proxy(server.port) as proxy:
        task.app.conf.singleton_backend_url = proxy.url
        task.singleton_client().set_retry(Retry(NoBackoff(), 0))
        run(task, task.delay().id)
        proxy.heal()
        wait_until(lambda: not key_lease._pending(), "the lease's last step")

    assert not client.exists("key")


@one_library
def test_a_body_that_has_lost_its_key_sets_it_again_once_the_later_call_has_ended(
    make, client, server
):
    def body():
        proxy.refuse()
        wait_for_no_key(client)
        client.set("key", str(uuid.uuid4()), px=500)
        proxy.heal()
        wait_until(lambda: client.get("key") == task.request.id, "the key to be set", timeout=5)
        return "set again"

    task = make(body)
    with Proxy(server.port) as proxy:
        task.app.conf.singleton_backend_url = proxy.url
        task.singleton_client().set_retry(Retry(NoBackoff(), 0))

        assert run(task, task.delay().id).retval == "set again"
