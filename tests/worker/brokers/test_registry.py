"""The registry of a Redis broker, with the test in the place of the workers."""

import json
import re
import threading
from contextlib import ExitStack
from pathlib import Path

import kombu
import pytest
import redis

from celery_singleton_lock.worker.brokers.redis import registry as registry_module
from celery_singleton_lock.worker.brokers.redis.registry import Registry
from harness import Proxy
from tests.support import LONG_TTL, TIMEOUT, wait_until
from tests.support.records import logged

pytestmark = pytest.mark.leaves_keys


def message(tag):
    route = {"exchange": "", "routing_key": "celery"}
    return {"body": tag, "headers": {}, "properties": {"delivery_tag": tag, "delivery_info": route}}


@pytest.fixture
def client(redis_server):
    return redis_server.client


@pytest.fixture
def proxy(redis_server):
    with Proxy(redis_server.port) as proxy:
        yield proxy


@pytest.fixture
def connect(proxy):
    """Gives a registry a new connection, and makes the registry unless there is one."""

    def connect(registry=None, lease=LONG_TTL, **options):
        connection = stack.enter_context(kombu.Connection(proxy.url, transport_options=options))
        registry = registry or Registry("worker", lease, lambda name, count: None)
        registry.connect(connection.default_channel)
        stack.callback(registry.close)
        # Its first renewal, which comes at once, must not revive it in ``take_for_dead``.
        wait_until(lambda: registry._recovery._checked_at, "the first renewal", interval=0.005)
        return registry

    with ExitStack() as stack:
        yield connect


def queued(client):
    return [json.loads(each)["body"] for each in reversed(client.lrange("celery", 0, -1))]


def take_for_dead(client, tag):
    """Has another worker recover the one that holds this message."""
    holders = client.zrange("unacked.holders", 0, -1)
    (holder,) = (
        name for name in holders if tag in str(client.zrange(f"unacked.held.{name}", 0, 0))
    )
    client.zadd("unacked.holders", {holder: 0})
    with kombu.Connection(f"redis://127.0.0.1:{client.get_connection_kwargs()['port']}") as other:
        channel = other.default_channel
        recovering = registry_module.RegistryClient(channel, channel.pool)
        return recovering.remove(holder, recovering.entries_of(holder), "front", if_dead=True)


@pytest.mark.parametrize("reconnects", ["before the successor has it", "after that"])
def test_a_worker_that_was_taken_for_dead_leaves_its_successors_message(
    connect, client, reconnects
):
    def reconnect():
        revived.lose_connection({"job": message("job")})
        connect(revived).flush()

    revived, successor = connect(), connect()
    revived.add(message("job"), "celery")
    assert take_for_dead(client, "job") == 1

    if reconnects != "after that":
        reconnect()
    successor.add(json.loads(client.rpop("celery")), "celery")
    if reconnects == "after that":
        reconnect()
    revived.acknowledge(["job"])
    revived.flush()

    assert take_for_dead(client, "job") == 1
    assert queued(client) == ["job"]
    assert not client.keys("unacked*")


def test_a_dead_worker_of_release_0_2_0_is_recovered(client):
    """Its entries name no delivery, and it leaves the id of an earlier one as it is."""
    client.hset("unacked", "job", json.dumps([message("job"), "", "celery"]))
    client.hset("unacked.latest", "job", "an earlier delivery")
    client.zadd("unacked.held.old worker", {'["job", "celery", 15]': 0})
    client.zadd("unacked.holders", {"old worker": 0})

    assert take_for_dead(client, "job") == 1
    assert (queued(client), client.keys("unacked*")) == (["job"], [])


def test_a_full_server_takes_every_write(connect, client, caplog):
    registry = connect(visibility_timeout=0.3)
    client.config_set("maxmemory", 1)

    for tag in ("given back", "running"):
        registry.add(message(tag), "celery")
    registry.give_back({"given back": None}, "front")
    registry.interrupt_brpop()
    registry.flush()
    registry.push_back(message("pushed back"), "celery")

    assert queued(client) == ["pushed back", "given back"]
    assert client.llen(registry.interrupt_list) == 1
    filed_at = client.zscore("unacked_index", "running")
    wait_until(lambda: client.zscore("unacked_index", "running") > filed_at, "a refresh")
    assert logged(caplog) == []


def test_a_server_that_has_lost_the_scripts_is_sent_them_again(connect, client, caplog):
    registry = connect()
    registry.add(message("before"), "celery")
    client.script_flush()

    registry.add(message("after"), "celery")

    assert (sorted(client.hkeys("unacked")), logged(caplog)) == (["after", "before"], [])


def test_a_message_is_filed_at_once_while_other_writes_are_pending(connect, client):
    registry, go_on = connect(), threading.Event()
    registry.confirm(lambda: go_on.wait(TIMEOUT))  # This holds up the writer.

    registry.add(message("job"), "celery")

    assert client.hkeys("unacked") == ["job"]
    go_on.set()


def test_writes_wait_in_the_background_for_a_server_that_refuses(connect, client, caplog):
    registry, confirmed = connect(), threading.Event()
    for tag in ("done", "waiter"):
        registry.add(message(tag), "celery")
    client.config_set("min-replicas-to-write", 1)

    registry.give_back({"waiter": message("waiter")}, "front")
    registry.acknowledge(["done"])
    registry.confirm(confirmed.set)

    wait_until(lambda: re.search("give messages back .*NOREPLICAS", caplog.text), "the warning")
    assert not confirmed.is_set()
    client.config_set("min-replicas-to-write", 0)
    assert confirmed.wait(TIMEOUT)
    assert (queued(client), client.keys("unacked*")) == (["waiter"], [])


def test_writes_that_a_server_has_lost_are_made_again(connect, client):
    registry = connect()
    for tag in ("done", "waiter", "running"):
        registry.add(message(tag), "celery")
    snapshot = [key for key in client.keys("unacked*") if client.copy(key, f"old {key}")]
    registry.acknowledge(["done"])
    registry.give_back({"waiter": None}, "front")
    registry.flush()
    client.delete("celery")
    for key in snapshot:
        client.rename(f"old {key}", key)

    connect(registry).flush()

    assert (queued(client), client.hkeys("unacked")) == (["waiter"], ["running"])


@pytest.mark.parametrize("lost", ["the request", "the reply"])
def test_a_message_is_pushed_back_once_whatever_is_lost(connect, client, proxy, lost):
    registry, go_on = connect(), threading.Event()
    registry.confirm(lambda: go_on.wait(TIMEOUT))  # This holds up the writer's second try.
    proxy.refuse() if lost == "the request" else proxy.drop_reply(b"first")

    registry.push_back(message("first"), "celery")
    proxy.heal()
    registry.push_back(message("second"), "celery")
    go_on.set()
    registry.flush()

    assert sorted(queued(client)) == ["first", "second"]
    assert all(client.ttl(key) > 0 for key in client.keys("unacked*"))


def test_a_message_that_is_popped_again_is_pushed_back_again(connect, client):
    registry = connect()

    registry.push_back(message("job"), "celery")
    registry.push_back(json.loads(client.rpop("celery")), "celery")
    registry.flush()

    assert (queued(client), client.keys("unacked*")) == (["job"], [])


def test_its_threads_and_connections_end_with_it(redis_server, client):
    threads, clients = set(threading.enumerate()), len(client.client_list())
    registry = Registry("worker", LONG_TTL, lambda name, count: None)
    with kombu.Connection(redis_server.url) as connection:
        registry.connect(connection.default_channel)
        registry.add(message("job"), "celery")
        registry.acknowledge(["job"])
        assert len(set(threading.enumerate()) - threads) == 2

        registry.close()

    assert not client.keys("unacked*")
    wait_until(lambda: set(threading.enumerate()) <= threads, "the threads to end")
    wait_until(lambda: len(client.client_list()) == clients, "the connections to close")


def test_the_check_at_start_up_tries_every_command_of_the_scripts():
    def commands(*paths):
        return {name for path in paths for name in re.findall(r"'([A-Z]{3,})'", path.read_text())}

    lua = Path(registry_module.__file__).parent / "lua"

    untried = commands(*lua.glob("*.lua")) - commands(lua / "check.lua")

    # The prelude and its clock() run the first two, and the last is an option.
    assert untried == {"PERSIST", "TIME", "WITHSCORES"}


def test_a_message_is_filed_on_the_connection_that_is_given(connect, client, redis_server):
    registry = connect()
    with redis.Redis.from_url(redis_server.url, client_name="given").client() as given:
        registry.add(message("before"), "celery", given.connection)
        client.script_flush()
        registry.add(message("after"), "celery", given.connection)

        last = {each["name"]: each["cmd"] for each in client.client_list()}
    assert (sorted(client.hkeys("unacked")), last["given"]) == (["after", "before"], "eval")


def test_with_retry_on_timeout_a_message_is_filed_through_the_pool(connect, client, redis_server):
    registry, options = connect(), {"client_name": "given", "retry_on_timeout": True}
    pool = redis.ConnectionPool.from_url(redis_server.url, **options)
    with redis.Redis.from_pool(pool) as owner, owner.client() as given:
        given.ping()
        registry.add(message("job"), "celery", given.connection)

        last = {each["name"]: each["cmd"] for each in client.client_list()}
    assert (client.hkeys("unacked"), last["given"]) == (["job"], "ping")
