"""The forms that a Redis URL can take, and what is said of a wrong one."""

import logging
import traceback

import pytest
from celery import shared_task
from redis import CredentialProvider, Redis, SSLConnection

from celery_singleton_lock import ConfigurationError, LockUnavailable, SingletonTask, hold
from celery_singleton_lock.config.settings import Settings
from celery_singleton_lock.store.address import Address
from harness import RedisServer
from tests.support import need
from tests.support.apps import make_app
from tests.support.leaks import library_keys

PASSWORD = "hunter2"
PROVIDER = f"{__name__}.Vault"


class Vault(CredentialProvider):
    def get_credentials(self):
        return "default", PASSWORD


@shared_task(base=SingletonTask, ignore_result=True)
def job():
    pass


@pytest.fixture(scope="module")
def server():
    need("redis-server", "valkey-server")
    with RedisServer("--requirepass", PASSWORD, "--unixsocket", "redis.sock") as server:
        yield server


def app_with(server, settings):
    def fill(value):
        if not isinstance(value, str):
            return value
        address, socket = f"{server.host}:{server.port}", server.directory / "redis.sock"
        return value.format(
            at=address, host=server.host, port=server.port, socket=socket, secret=PASSWORD
        )

    return make_app({"broker_url": "memory://"} | {k: fill(v) for k, v in settings.items()})


def own(url, **options):
    return {"singleton_lock_url": url, "singleton_lock_options": options}


@pytest.mark.core
@pytest.mark.parametrize(
    ("settings", "database"),
    [
        (own("redis://:{secret}@{at}"), 0),
        (own("redis://:{secret}@{at}/"), 0),
        (own("redis://default:{secret}@{at}/3"), 3),
        (own("  REDIS://:{secret}@{at}/3\n"), 3),
        (own("redis://{at}?db=3&password={secret}&socket_timeout=5"), 3),
        (own("redis://{at}", password=PASSWORD, db=3), 3),
        (own("redis://:{secret}@{at}/3", decode_responses=True, protocol=3), 3),
        (own("redis://{at}/3?credential_provider=" + PROVIDER), 3),
        (own("unix://:{secret}@{socket}?db=3"), 3),
        (own("redis+socket://:{secret}@{socket}?virtual_host=3"), 3),
        ({"broker_url": "redis://:{secret}@{at}//"}, 0),
        ({"broker_url": "redis://:{secret}@{at}/3?visibility_timeout=60"}, 3),
        ({"broker_url": "redis://{at}/3", "broker_password": PASSWORD}, 3),
        ({"broker_url": "redis://{at}/3?credential_provider=" + PROVIDER}, 3),
        ({"broker_url": None, "broker_write_url": "redis://:{secret}@{at}/3"}, 3),
        ({"result_backend": "redis://:{secret}@{at}/3"}, 3),
        ({"result_backend": "socket://:{secret}@{socket}?virtual_host=3"}, 3),
        (
            {
                "result_backend": "redis://",
                "redis_host": "{host}",
                "redis_port": "{port}",
                "redis_db": 3,
                "redis_password": PASSWORD,
            },
            3,
        ),
    ],
    ids=str,
)
def test_a_url_leads_to_its_server_and_database(server, settings, database):
    with (
        Redis(server.host, server.port, database, PASSWORD, decode_responses=True) as client,
        app_with(server, settings),
        hold("ledger", wait=0),
    ):
        assert library_keys(client)


@pytest.mark.core
@pytest.mark.parametrize(
    "settings",
    [
        {"broker_url": "redis://cache/0", "broker_port": 7000},
        {"broker_url": "redis://cache:7001/0", "broker_port": 7000},
        {"broker_url": "sentinel://cache/0"},
        {"broker_url": "sentinel://cache/0", "broker_port": 7000},
        {"result_backend": "redis", "redis_host": "cache", "redis_port": 7000},
        {"result_backend": "sentinel://cache/0"},
    ],
    ids=str,
)
def test_a_url_without_a_port_gets_the_one_that_celery_uses(settings):
    options = {"master_name": "main"}
    both = {"broker_transport_options": options, "result_backend_transport_options": options}

    with make_app(both | settings) as app:  # Nothing here connects.
        if "broker_url" in settings:
            broker = app.connection_for_write()
            port = broker.port or broker.transport.default_port
        else:
            port = app.backend.connparams.get("hosts", [app.backend.connparams])[0]["port"]

        assert Address(Settings.of(app)).describe() == f"cache:{port}"


@pytest.mark.core
@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (own("http://:{secret}@{at}"), "must start with one of redis://"),
        (own(":{secret}@{at}"), "must start with one of redis://"),
        (own("redis://:{secret}@{host}:port/0"), "port"),
        (own("redis://:{secret}@{host}:99999/0"), "port"),
        (own("redis://:{secret}@{at}/locks"), "database number"),
        (own("redis://:{secret}/x@{at}/0"), "percent-encode"),
        (own("redis://:{secret}#x@{at}/0"), "percent-encode"),
        (own("redis://:{secret}?x@{at}/0"), "percent-encode"),
        (own("redis://:{secret}@{at}/0?socket_timeout=soon"), "singleton_lock_url"),
        (own("redis://:{secret}@{at}/0?colour=red"), "colour"),
        (own("redis://:{secret}@{at}/0", colour="red"), "colour"),
        (own("redis://:{secret}@{at}/0", max_connections="many"), "singleton_lock_options"),
        (own("redis://:{secret}@{at}/0?credential_provider=no.such.Thing"), "credential_provider"),
        (own("rediss://:{secret}@{at}/0?ssl_cert_reqs=maybe"), "maybe"),
        (own("sentinel://:{secret}@{at}/0"), "master_name"),
        (
            own("sentinel://:{secret}@{at}/0", master_name="main", sentinel_kwargs={"colour": 1}),
            "colour",
        ),
        (own("redis://:{secret}@{at}/0;redis://:{secret}@{at}/1"), "several servers"),
        ({"broker_url": "redis://:{secret}@{at}/0;redis://:{secret}@{at}/1"}, "several servers"),
        (own("redis://:{secret}@{at}/0") | {"singleton_lock_options": "{secret}"}, "dict"),
    ],
    ids=str,
)
def test_a_wrong_url_is_explained_without_its_password(server, settings, advice):
    with (
        app_with(server, settings),
        pytest.raises(ConfigurationError, match=advice) as raised,
        hold("ledger", wait=0),
    ):
        pass

    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


def address_of(settings):
    """Nothing here connects."""
    with make_app({"broker_url": "memory://"} | settings) as app:
        return Address(Settings.of(app))


@pytest.mark.core
@pytest.mark.parametrize("setting", ["singleton_lock_url", "broker_url", "result_backend"])
@pytest.mark.parametrize(
    "url",
    [
        "redis://:#{secret}@cache/0",
        "redis://:?{secret}@cache/0",
        "redis://:123#{secret}@cache/0",
        "redis://:123?{secret}=x@cache/0",
        "redis://user:p@ss#{secret}@cache/0",
        "redis://cache/0?password=x#{secret}",
    ],
)
def test_a_password_that_cuts_its_url_short_is_explained(setting, url):
    with pytest.raises(ConfigurationError, match=f"{setting} .*percent-encode") as raised:
        address_of({setting: url.format(secret=PASSWORD)})

    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


@pytest.mark.core
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (own("redis://:a%23b%3Fc@cache"), {"password": "a#b?c"}),
        (own("redis://:p@ss@cache"), {"password": "p@ss"}),
        (own("redis://cache?password=p@ss&client_name=web@1"), {"password": "p@ss"}),
        (own("redis://cache/2", db="2", password=None), {"db": 2}),
        (own("redis://cache?ssl=false"), {"tls": False}),
        (own("redis://cache?ssl=0&ssl_cert_reqs=none"), {"tls": False}),
        (own("redis://cache", ssl="False"), {"tls": False}),
        (own("redis://cache", ssl_cert_reqs=None), {"tls": False}),
        (own("redis://cache?ssl=True"), {"tls": True}),
        (own("redis://cache?ssl_cert_reqs=none", ssl="on"), {"tls": True}),
        (own("rediss://cache?ssl_check_hostname=off"), {"check_hostname": False}),
        (own("rediss://cache", ssl_validate_ocsp="false"), {"ssl_validate_ocsp": False}),
        (own("redis://cache", socket_keepalive="off"), {"socket_keepalive": False}),
    ],
    ids=str,
)
def test_a_url_and_its_options_are_read_as_they_are_meant(settings, expected):
    address = address_of(settings)
    connection = address.connection(address.locate())
    found = vars(connection) | {"tls": isinstance(connection, SSLConnection)}

    assert address.describe() == "cache:6379"
    assert {name: found[name] for name in expected} == expected


@pytest.mark.core
@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (own("redis://cache?ssl=maybe"), "ssl in singleton_lock_url must be true or false"),
        (own("rediss://cache?ssl=false"), "both rediss:// and ssl=false"),
        (own("rediss://cache", ssl=False), "differ in ssl"),
        (own("redis://cache?ssl_ca_certs=/ca.pem"), "would not use TLS.*rediss://"),
        (own("redis://cache/0", host="locks"), "differ in host"),
        (own(None, db=2) | {"broker_url": "redis://cache/0"}, "broker_url .* differ in db"),
        (own("sentinel://cache", master_name="m", sentinel_kwargs="{}"), "sentinel_kwargs .* dict"),
    ],
    ids=str,
)
def test_an_option_that_would_be_ignored_or_reversed_is_explained(settings, advice):
    with pytest.raises(ConfigurationError, match=advice):
        address_of(settings)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (own("redis://:{secret}-wrong@{at}/0"), "invalid username-password"),
        (own("redis://{at}/0"), "Authentication"),
        (own("redis://:{secret}@{at}/99"), "out of range"),
        (own("unix://:{secret}@{socket}.missing"), "No such file"),
        (own("rediss://:{secret}@{at}/0", socket_timeout=0.2), "cannot be used"),
        (own("redis+cluster://:{secret}@{at}"), "cluster support disabled"),
        (own("sentinel://:{secret}@{at}/0", master_name="main"), "cannot find the master"),
    ],
    ids=str,
)
def test_a_server_that_refuses_is_reported_without_the_password(server, caplog, settings, cause):
    caplog.set_level(logging.DEBUG)
    with app_with(server, settings):
        assert job.delay().joined is False
        with pytest.raises(LockUnavailable, match=cause) as raised, hold("ledger", wait=0):
            pass

    assert cause in caplog.text
    assert PASSWORD not in caplog.text + "".join(traceback.format_exception(raised.value))


@pytest.mark.worker(count=0)
def test_a_worker_with_a_wrong_url_stops_and_says_why(celery_setup, redis_server):
    url = f"redis://:{PASSWORD}/x@{redis_server.host}:{redis_server.port}/0"

    worker = celery_setup.start_worker(settings={"singleton_lock_url": url}, wait=False)

    assert worker.wait() != 0
    assert "singleton_lock_url is not a valid Redis URL" in worker.logs()
    assert PASSWORD not in worker.logs()
