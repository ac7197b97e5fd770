"""Every way to reach Redis, each against a real server."""

import asyncio
import subprocess

import pytest
from celery import shared_task

from celery_singleton_lock import LockUnavailable, SingletonTask, hold
from harness import RedisCluster, SentinelGroup, release_port, reserve_port
from tests.store import LONG_TIMEOUTS
from tests.support import journal, need, wait_until
from tests.support.apps import make_app
from tests.support.leaks import library_keys

PASSWORD = "hunter2"

pytestmark = [
    pytest.mark.worker(count=0, concurrency=2),
    pytest.mark.settings(singleton_lock_ttl=4, singleton_lock_options=LONG_TIMEOUTS),
]


@shared_task(base=SingletonTask, locks=["ledger"], ignore_result=True)
def post(name, gate=None):
    journal.work(name, gate=gate)


@pytest.fixture
def assert_locks_work(celery_setup):
    """Uses each kind of connection that the library makes: caller, line, child and heartbeat."""

    def check(server, *, wakes=True, **settings):
        client = server.client
        celery_setup.configure(**settings)
        celery_setup.start_worker()
        holder = post.delay("holder", gate="go")
        journal.wait_started()
        assert post.delay("holder", gate="go").id == holder.id
        post.delay("waiter")
        celery_setup.wait_for_log("waits for")

        (lock,) = (key for key in client.keys("*ledger*") if client.type(key) == "hash")
        (permit,) = set(client.hkeys(lock)) - {"state"}
        granted = client.hget(lock, permit)
        wait_until(lambda: client.hget(lock, permit) != granted, "a heartbeat")
        assert bool(client.pubsub_channels("*wake:*")) == wakes
        journal.open("go")

        runs = journal.wait_ended(count=2)
        assert [(run.label, run.error) for run in runs] == [("holder", None), ("waiter", None)]
        assert journal.max_overlap() == 1
        assert "cannot be used" not in celery_setup.logs()
        assert PASSWORD not in celery_setup.logs()
        wait_until(lambda: not client.keys("*:job:*") + client.keys("*ledger*"), "the release")

    return check


def add_user(server, *rules):
    server.client.execute_command("ACL", "SETUSER", "app", "on", f">{PASSWORD}", *rules)
    return f"redis://app:{PASSWORD}@{server.host}:{server.port}/0"


@pytest.mark.core
def test_the_password_comes_from_the_broker(assert_locks_work, start_redis):
    password = f"{PASSWORD}@/:%"
    server = start_redis("--requirepass", password, client_options={"password": password})

    url = f"redis://:{PASSWORD}%40%2F%3A%25@{server.host}:{server.port}/0"
    assert_locks_work(server, broker_url=url)


def test_an_acl_user_needs_only_its_prefix_and_no_admin_command(assert_locks_work, start_redis):
    server = start_redis()
    url = add_user(server, "~{singleton}:*", "&{singleton}:*", "+@all", "-@dangerous", "+info")

    assert_locks_work(server, singleton_lock_url=url)
    assert server.client.acl_log() == []


def test_an_acl_user_without_channels_is_warned_and_works(
    assert_locks_work, celery_setup, start_redis
):
    server = start_redis()
    url = add_user(server, "~*", "resetchannels", "+@all")

    assert_locks_work(server, wakes=False, singleton_lock_url=url)
    assert celery_setup.logs().count("bars the channels") == 1


def test_an_acl_user_without_info_is_warned_and_works(assert_locks_work, celery_setup, start_redis):
    server = start_redis()
    url = add_user(server, "~*", "&*", "+@all", "-@dangerous")

    assert_locks_work(server, singleton_lock_url=url)
    assert celery_setup.logs().count("bars INFO") == 1


@pytest.fixture
def tls(start_redis, tmp_path):
    """A server that also listens for TLS, at ``.tls_address``, and wants a client certificate."""
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    names = "-subj /CN=tests -addext subjectAltName=IP:127.0.0.1"
    command = [need("openssl"), *request.split(), *names.split()]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    port = reserve_port()
    server = start_redis(
        *("--tls-port", port, "--tls-key-file", key),
        *("--tls-cert-file", certificate, "--tls-ca-cert-file", certificate),
    )
    server.tls_address = f"{server.host}:{port}"
    server.files = {
        "ssl_ca_certs": str(certificate),
        "ssl_certfile": str(certificate),
        "ssl_keyfile": str(key),
    }
    yield server
    release_port(port)


def query(options):
    return "&".join(f"{name}={value}" for name, value in options.items())


def test_tls_comes_from_broker_use_ssl(assert_locks_work, tls):
    assert_locks_work(
        tls,
        broker_url=f"redis://{tls.tls_address}/0",
        broker_use_ssl={"ssl_cert_reqs": 2, **tls.files},  # ssl.CERT_REQUIRED
    )


def test_tls_works_for_coroutines(tls):
    url = f"rediss://{tls.tls_address}/0?ssl_cert_reqs=required&{query(tls.files)}"

    async def keys_inside():
        async with hold("ledger"):
            await asyncio.sleep(0.05)
            return library_keys(tls.client)

    async def in_turn():
        return await asyncio.gather(keys_inside(), keys_inside())

    with make_app({"broker_url": "memory://", "singleton_lock_url": url}):
        assert all(asyncio.run(in_turn()))


@pytest.mark.parametrize("pool", ["gevent", "eventlet"])
def test_tls_works_in_a_green_pool(assert_locks_work, tls):
    url = f"rediss://{tls.tls_address}/0?ssl_cert_reqs=required&{query(tls.files)}"
    assert_locks_work(tls, singleton_lock_url=url)


@pytest.mark.parametrize("source", ["broker's query", "backend's setting", "own options"])
def test_tls_options_are_read_from_the(tls, source):
    url = f"rediss://{tls.tls_address}/0"
    settings = {
        "broker's query": {"broker_url": f"{url}?ssl_cert_reqs=CERT_REQUIRED&{query(tls.files)}"},
        "backend's setting": {
            "result_backend": url,
            "redis_backend_use_ssl": {"ssl_cert_reqs": 2, **tls.files},
        },
        "own options": {"singleton_lock_url": url, "singleton_lock_options": tls.files},
    }[source]

    with make_app({"broker_url": "memory://"} | settings), hold("ledger", wait=0):
        assert library_keys(tls.client)


@pytest.mark.core
@pytest.mark.parametrize(
    "settings",
    [
        {"broker_url": "rediss://{tls}/0"},
        {"broker_url": "rediss://{tls}/0?ssl_cert_reqs=none"},
        {"broker_url": "redis://{tls}/0?ssl_cert_reqs=CERT_NONE"},
        {"broker_url": "redis://{tls}/0?ssl_ca_certs={ca}"},
        {"broker_url": "rediss://{tls}/0", "broker_use_ssl": {"ssl_cert_reqs": None}},
        {
            "broker_url": "rediss://{tls}/0?ssl_cert_reqs=none",
            "broker_use_ssl": {"ssl_ca_certs": "missing.pem"},
        },
        {"broker_url": "rediss://{plain}/0", "broker_use_ssl": True},
        {"broker_url": "redis://{plain}/0", "broker_use_ssl": True},
        {"result_backend": "rediss://{tls}/0?ssl_cert_reqs=CERT_NONE"},
        {"result_backend": "rediss://{tls}/0?ssl_cert_reqs=required&ssl_ca_certs={ca}"},
        {"result_backend": "rediss://{tls}/0", "redis_backend_use_ssl": {"ssl_cert_reqs": 0}},
    ],
    ids=str,
)
def test_an_inherited_url_reaches_a_self_signed_server_as_celery_does(tls, settings):
    tls.client.config_set("tls-auth-clients", "no")
    parts = {"tls": tls.tls_address, "plain": f"{tls.host}:{tls.port}"}
    source = next(iter(settings))
    url = settings[source].format(ca=tls.files["ssl_ca_certs"], **parts)

    with make_app({"broker_url": "memory://"} | settings | {source: url}) as app:
        with app.connection_for_write() as broker:
            assert (broker.channel() if source == "broker_url" else app.backend).client.ping()
        with hold("ledger", wait=0):
            assert library_keys(tls.client)


@pytest.mark.parametrize("asker", ["own URL", "own options", "broker's query"])
def test_a_self_signed_server_is_refused_where_a_setting_asks_to_verify(tls, asker):
    tls.client.config_set("tls-auth-clients", "no")
    url = f"rediss://{tls.tls_address}/0"
    settings = {
        "own URL": {"singleton_lock_url": url},
        "own options": {"singleton_lock_options": {"ssl_ca_path": str(tls.directory)}},
        "broker's query": {"broker_url": f"{url}?ssl_cert_reqs=required"},
    }[asker]

    with (
        make_app({"broker_url": url} | settings),
        pytest.raises(LockUnavailable, match="CERTIFICATE_VERIFY_FAILED"),
        hold("ledger", wait=0),
    ):
        pass


def test_a_socket_in_the_brokers_url_ignores_broker_password_as_celery_does(start_redis):
    server = start_redis("--unixsocket", "redis.sock")
    url = f"redis+socket://{server.directory}/redis.sock"

    with make_app({"broker_url": url, "broker_password": PASSWORD}) as app:
        with app.connection_for_write() as broker:
            assert broker.channel().client.ping()
        with hold("ledger", wait=0):
            assert library_keys(server.client)


def test_a_certificate_that_is_not_trusted_is_refused(tls):
    options = tls.files | {"ssl_ca_certs": None}
    url = f"rediss://{tls.tls_address}/0"

    with (
        make_app({"singleton_lock_url": url, "singleton_lock_options": options}),
        pytest.raises(LockUnavailable, match="CERTIFICATE_VERIFY_FAILED"),
        hold("ledger", wait=0),
    ):
        pass


def test_a_unix_socket_comes_from_the_broker(assert_locks_work, start_redis):
    server = start_redis("--unixsocket", "redis.sock", client_options={"db": 3})

    url = f"redis+socket://{server.directory}/redis.sock?virtual_host=3"
    assert_locks_work(server, broker_url=url)


@pytest.mark.core
def test_sentinel_comes_from_the_broker(assert_locks_work, start_redis):
    down = start_redis()
    down.stop()
    with SentinelGroup(password=PASSWORD, sentinel_password="watchword") as group:
        assert_locks_work(
            group.master,
            broker_url=f"sentinel://:{PASSWORD}@{down.host}:{down.port}/0;{group.url}",
            broker_transport_options={
                "master_name": group.NAME,
                "sentinel_kwargs": {"password": "watchword", **LONG_TIMEOUTS},
            },
        )


def test_a_cluster_is_entered_through_any_node(assert_locks_work):
    with RedisCluster() as cluster:
        owner = cluster.owner("{singleton}")
        others = [node for node in cluster.nodes if node is not owner]

        url = f"redis+cluster://{others[0].host}:{others[0].port}"
        assert_locks_work(owner, singleton_lock_url=url)
        assert [node.client.dbsize() for node in others] == [0, 0]


def test_valkey_serves_as_broker_and_lock_store(assert_locks_work, start_redis):
    need("valkey-server")
    server = start_redis(binary="valkey-server")
    assert server.client.info("server")["server_name"] == "valkey"

    assert_locks_work(server, broker_url=server.url)


def test_the_brokers_global_keyprefix_covers_the_locks(assert_locks_work, start_redis):
    server = start_redis()
    add_user(server, "~shop:*", "&*", "+@all")

    assert_locks_work(
        server,
        broker_url=f"redis://app:{PASSWORD}@{server.host}:{server.port}/0",
        broker_transport_options={"global_keyprefix": "shop:"},
    )


def test_apps_with_different_global_keyprefixes_share_no_job(start_redis):
    url = start_redis().url

    def call(prefix):
        options = {"global_keyprefix": prefix}
        with make_app({"broker_url": url, "broker_transport_options": options}):
            job_id = post.delay("job").id
            assert post.delay("job").id == job_id
            return job_id

    assert call("shop:") == call("shop:") != call("blog:")
