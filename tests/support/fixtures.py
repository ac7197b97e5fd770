"""The fixtures behind ``celery_setup``: a Redis, an app and real workers for each test.

Workers import the test's own module, so its tasks are defined there with ``shared_task``.
The markers ``worker`` and ``settings`` shape the setup; so does asking for ``lock_server`` or
``lock_proxy``, and parametrizing ``pool``. The lease is long, unless the test is marked
``short_lease`` or its module imports ``TTL``.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import kombu.pools
import pytest
from celery import Celery, _state
from celery.result import AsyncResult
from hypothesis.internal.conjecture import providers
from pytest_celery import CeleryTestBackend, CeleryTestBroker, CeleryWorkerCluster

from celery_singleton_lock.locking import heartbeat
from celery_singleton_lock.locking.release_retries import ReleaseRetries
from harness import Journal, Proxy, RedisServer
from tests.support import LONG_TTL, TTL, need
from tests.support.apps import make_app
from tests.support.epochs import write_old_epoch
from tests.support.local_setup import Launcher, LocalContainer, LocalSetup
from tests.support.warm_start import fork_server


def marked(request: pytest.FixtureRequest, name: str) -> dict[str, Any]:
    """The keywords of every marker called ``name``. A test's override its module's."""
    markers = reversed(list(request.node.iter_markers(name)))
    return {key: value for marker in markers for key, value in marker.kwargs.items()}


@functools.cache
def _module_of(finalizer: Callable[[Celery], object]) -> str:
    """The module of the task that this callback of Celery's adds to an app."""
    function = inspect.getclosurevars(finalizer).nonlocals.get("fun", finalizer)
    return getattr(function, "__module__", "")


def _is_foreign(finalizer: Callable[[Celery], object], test_module: ModuleType) -> bool:
    module = _module_of(finalizer)
    return ".test_" in module and module != test_module.__name__


@pytest.fixture(autouse=True)
def isolation(request, tmp_path_factory, monkeypatch) -> Iterator[None]:
    """A new journal, no broker from the developer's shell, and no task or app left over."""
    # An earlier test's releases would be tried at its Redis for an hour. The queue is replaced, not
    # emptied, because the heartbeat puts back the release that it is trying just now.
    heartbeat._heartbeat().retries = ReleaseRetries()
    monkeypatch.setenv(Journal.VARIABLE, str(tmp_path_factory.mktemp("journal")))
    for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND"):
        monkeypatch.delenv(f"CELERY_{name}", raising=False)
    # Each task is added to every app made later. All test modules' tasks would cost each app a
    # quarter of a second, and a task that a test defines wrongly would break the next test.
    own = {each for each in _state._on_app_finalizers if not _is_foreign(each, request.module)}
    monkeypatch.setattr(_state, "_on_app_finalizers", own)
    yield
    Celery("between-tests", broker="memory://").set_default()


@pytest.fixture(autouse=True, scope="session")
def quiet_old_results() -> None:
    """A result unsubscribes when it is collected: a 20 s stall once its test's Redis is gone."""
    unsubscribe = AsyncResult.__del__

    def unless_over(result: AsyncResult) -> None:
        if not hasattr(result.app, "test_is_over"):
            unsubscribe(result)

    AsyncResult.__del__ = unless_over


@pytest.fixture
def same_examples(monkeypatch) -> Iterator[None]:
    """Even with a fixed seed, Hypothesis draws some values from the literals in every imported
    module of the project. Without this, a test's examples depend on which tests ran before it."""
    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)
    providers.CONSTANTS_CACHE.cache.clear()
    yield
    providers.CONSTANTS_CACHE.cache.clear()


# Servers


@pytest.fixture
def start_redis() -> Iterator[Any]:
    """Starts an empty ``RedisServer`` with the given arguments, for the length of the test."""
    need("redis-server", "valkey-server")
    with contextlib.ExitStack() as servers:
        yield lambda *args, **options: servers.enter_context(RedisServer(*args, **options))


@pytest.fixture
def start_lock_store(request, start_redis) -> Any:
    """Starts a Redis that is long in use. For an empty one, mark the test ``first_install``."""

    def start() -> RedisServer:
        server = start_redis()
        if not request.node.get_closest_marker("first_install"):
            prefix = marked(request, "settings").get("singleton_lock_prefix", "singleton")
            write_old_epoch(server.client, prefix)
        return server

    return start


@pytest.fixture
def redis_server(start_lock_store) -> RedisServer:
    """The broker and result backend, and by default the lock store."""
    return start_lock_store()


@pytest.fixture
def lock_server(start_lock_store) -> RedisServer:
    """Asking for this puts the locks on a server of their own."""
    return start_lock_store()


@pytest.fixture
def lock_store(request) -> RedisServer:
    """Whichever server has the locks."""
    apart = "lock_server" in request.fixturenames
    return request.getfixturevalue("lock_server" if apart else "redis_server")


@pytest.fixture
def lock_proxy(lock_store) -> Iterator[Proxy]:
    """Asking for this puts a proxy before the locks. The broker is still reached directly."""
    with Proxy(lock_store.port) as proxy:
        yield proxy


@pytest.fixture
def celery_broker(redis_server) -> CeleryTestBroker:
    return CeleryTestBroker(LocalContainer(redis_server, redis_server.url))


@pytest.fixture
def celery_backend(redis_server) -> CeleryTestBackend:
    return CeleryTestBackend(LocalContainer(redis_server, redis_server.url))


# The app


@pytest.fixture
def extra_settings() -> dict[str, Any]:
    """Override or parametrize this for settings that a marker cannot hold."""
    return {}


@pytest.fixture
def celery_setup_config(request, celery_worker_cluster_config, extra_settings) -> dict[str, Any]:
    settings = LocalSetup.config(celery_worker_cluster_config) | {
        "imports": [request.module.__name__],
        "singleton_lock_ttl": TTL if getattr(request.module, "TTL", None) == TTL else LONG_TTL,
    }
    for store in ("lock_server", "lock_proxy"):
        if store in request.fixturenames:
            settings["singleton_lock_url"] = request.getfixturevalue(store).url
    return settings | marked(request, "settings") | extra_settings


@pytest.fixture
def celery_setup_app(celery_setup_config) -> Iterator[Celery]:
    app = make_app(celery_setup_config)
    yield app
    app.test_is_over = True
    app.close()
    kombu.pools.reset()


@pytest.fixture
def app(celery_setup_app) -> Celery:
    """The caller's app. On its own, it starts a Redis but no worker."""
    return celery_setup_app


# Workers


@pytest.fixture(autouse=True, scope="session")
def stop_fork_server() -> Iterator[None]:
    yield
    fork_server.close()


@pytest.fixture
def pool(request) -> str:
    return marked(request, "worker").get("pool", "prefork")


@pytest.fixture
def launcher(request, celery_setup_app, celery_setup_config, pool) -> Iterator[Launcher]:
    options = marked(request, "worker") | {"pool": pool}
    options.pop("count", None)
    with contextlib.closing(Launcher(celery_setup_app, celery_setup_config, options)) as launcher:
        request.node.launcher = launcher  # for the failure report
        yield launcher


@pytest.fixture
def celery_worker_cluster(request, launcher) -> CeleryWorkerCluster | None:
    count = marked(request, "worker").get("count", 1)
    workers = [launcher.start_worker(wait=False) for _ in range(count)]
    for worker in workers:
        worker.wait_ready()
    return CeleryWorkerCluster(*workers) if workers else None


@pytest.fixture
def celery_worker(celery_worker_cluster):
    return celery_worker_cluster[0]


@pytest.fixture
def celery_setup(
    launcher, celery_worker_cluster, celery_broker_cluster, celery_backend_cluster
) -> LocalSetup:
    setup = LocalSetup(
        celery_worker_cluster, celery_broker_cluster, celery_backend_cluster, launcher.app
    )
    setup.launcher = launcher
    assert setup.ready(docker=False)
    return setup
