"""The harness does what the other tests rely on."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import redis
from celery import shared_task
from celery.signals import worker_ready

from celery_singleton_lock import SingletonTask, hold
from harness import Proxy
from harness.binaries import ROOT
from tests.support import POOLS, TIMEOUT, journal, wait_until
from tests.support.deliveries import is_alive
from tests.support.leaks import check_for_leaks


@shared_task
def plain(gate=None):
    journal.work(gate=gate)
    return "done"


@shared_task(bind=True)
def setting(self, name):
    return self.app.conf[name]


@shared_task(base=SingletonTask, locks=["disk"])
def locked(name):
    return name


@worker_ready.connect
def stall(sender, **_):
    if sender.app.conf.get("stall_before_the_loop"):
        journal.work("stall", gate="loop")


@pytest.fixture
def proxy(redis_server):
    with Proxy(redis_server.port) as proxy:
        yield proxy


@pytest.fixture
def client(proxy):
    with redis.Redis.from_url(proxy.url, socket_timeout=TIMEOUT) as client:
        client.ping()
        yield client


def ask_in_vain(client, *command, expecting):
    """Only a command that is to time out gets a short timeout."""
    connection = client.connection_pool.get_connection()
    connection.send_command(*command)
    if expecting is redis.TimeoutError and not connection.can_read(timeout=0.5):
        raise redis.TimeoutError
    connection.read_response()


@pytest.mark.parametrize("pool", [pool for pool in POOLS if pool != "solo"])
def test_the_journal_sees_plain_tasks_overlap(celery_setup, pool):
    results = [plain.delay("go") for _ in range(3)]
    journal.wait_started(count=3)
    journal.open("go")

    assert [result.get(TIMEOUT) for result in results] == ["done"] * 3
    assert journal.max_overlap() == 3
    assert {run.task_id for run in journal.ended()} == {result.id for result in results}


@pytest.mark.worker(count=0, pool="solo")
@pytest.mark.settings(result_expires=77)
def test_workers_and_other_threads_share_the_tests_settings(celery_setup, lock_proxy, lock_server):
    celery_setup.start_worker(loglevel="WARNING")

    with ThreadPoolExecutor() as threads:
        assert threads.submit(lambda: setting.delay("result_expires").get(TIMEOUT)).result() == 77
    assert setting.delay("singleton_lock_url").get(TIMEOUT) == lock_proxy.url
    assert lock_proxy.target_port == lock_server.port


@pytest.mark.worker(count=0, concurrency=1)
@pytest.mark.parametrize(
    ("options", "forked"),
    [({}, True), ({"pool": "gevent"}, False), ({"env": {"MP_LOG": ""}}, False)],
    ids=["plain", "green", "own-environment"],
)
def test_a_worker_is_forked_only_where_that_makes_no_difference(celery_setup, options, forked):
    worker = celery_setup.start_worker(**options)

    assert (psutil.Process(worker.pid).ppid() != os.getpid()) == forked


@pytest.mark.worker(concurrency=1)
def test_a_forked_worker_ends_like_any_other_process(celery_setup):
    worker = celery_setup.worker

    assert os.getsid(worker.pid) == os.getpgid(worker.pid) == worker.pid
    with pytest.raises(subprocess.TimeoutExpired):
        worker.wait(0.01)
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert not psutil.pid_exists(worker.pid)

    worker.restart()
    worker.kill()
    assert worker.returncode == -signal.SIGKILL


@pytest.mark.worker(count=0, pool="solo")
def test_a_command_reaches_a_ready_worker_whose_loop_has_not_begun(celery_setup):
    worker = celery_setup.start_worker(settings={"stall_before_the_loop": True}, wait=False)
    journal.wait_started("stall")

    celery_setup.app.control.revoke("early")
    journal.open("loop")

    worker.wait_for_log("flagged as revoked: early")


@pytest.mark.worker(count=2, concurrency=1)
def test_a_workers_log_records_can_be_told_apart_by_their_fields(celery_setup):
    with hold("disk"):
        first, second = locked.delay("first"), locked.delay("second")
        celery_setup.wait_for_record("waiting", count=2)

    (record,) = celery_setup.records("waiting", task_id=second.id)
    assert (record.task_name, record.levelname) == (locked.name, "INFO")
    assert first.id not in record.message
    assert sum(len(worker.records("waiting")) for worker in celery_setup.workers) == 2
    assert celery_setup.records("lost") == []


def test_a_lock_store_has_an_old_epoch_that_the_library_keeps(app, redis_server):
    with hold("disk", wait=0):
        born, past, *_ = redis_server.client.hget("{singleton}:1:epoch", "id").split()

    assert (born, past) == ("1000", "fresh")


@pytest.mark.first_install
def test_a_first_install_has_an_empty_redis(redis_server, lock_server):
    assert redis_server.client.dbsize() == lock_server.client.dbsize() == 0


def test_a_restarted_redis_is_empty_and_on_the_same_port(redis_server):
    redis_server.client.set("key", 1)
    redis_server.restart()

    assert redis_server.client.dbsize() == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_server_does_not_outlive_the_process_that_started_it(number):
    script = (
        "import harness, signal, time; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "server = harness.RedisServer().start(); server.freeze();"
        "print(server.pid, flush=True); time.sleep(60)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE
    ) as parent:
        server = psutil.Process(int(parent.stdout.readline()))
        parent.send_signal(number)

    def gone():
        try:
            return server.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert wait_until(gone, "the server to end")


def test_neither_a_fork_nor_its_server_outlives_the_process_that_started_it():
    script = (
        "import harness, os, sys, time; process = harness.Process("
        "[sys.executable, '-m', 'timeit', 'import time; time.sleep(60)'], name='fork');"
        "process.fork_server = harness.ForkServer([], os.environ); process.start().freeze();"
        "print(process.pid, flush=True); time.sleep(60)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE
    ) as parent:
        fork = psutil.Process(int(parent.stdout.readline()))
        pids = [fork.pid, fork.ppid()]
        parent.kill()

    assert parent.pid not in pids
    assert wait_until(lambda: not any(map(is_alive, pids)), "both to end")


def test_the_proxy_adds_latency(proxy, client):
    proxy.latency = 0.2
    start = time.monotonic()
    client.ping()

    assert time.monotonic() - start >= 0.2


@pytest.mark.parametrize(
    ("fault", "error"), [("refuse", redis.ConnectionError), ("blackhole", redis.TimeoutError)]
)
def test_a_fault_lasts_until_the_proxy_heals(proxy, client, fault, error):
    getattr(proxy, fault)()
    with pytest.raises(error):
        ask_in_vain(client, "PING", expecting=error)

    proxy.heal()
    assert client.ping()


def test_a_cut_breaks_open_connections(proxy, client, redis_server):
    before = client.client_id()
    proxy.cut()
    wait_until(lambda: not redis_server.client.client_list(client_id=[str(before)]))

    assert client.client_id() != before


@pytest.mark.parametrize(
    ("hang", "error"), [(False, redis.ConnectionError), (True, redis.TimeoutError)]
)
def test_a_request_whose_reply_is_dropped_still_takes_effect(proxy, client, hang, error):
    dropped = proxy.drop_reply(b"counter", skip=1, hang=hang)

    assert client.incr("counter") == 1
    with pytest.raises(error):
        ask_in_vain(client, "INCR", "counter", expecting=error)
    assert dropped.wait(TIMEOUT)
    assert client.incr("counter") == 3


def test_the_leak_check_catches_a_key_that_would_have_expired(start_redis):
    client = start_redis().client
    client.mset({"{singleton}:1:epoch": 1, "{singleton}:1:ran:a": 1, "foreign": 1})
    check_for_leaks([client])

    client.set("{singleton}:1:job:a", 1, px=600_000)
    with pytest.raises(pytest.fail.Exception, match="job:a"):
        check_for_leaks([client], timeout=0.1)
    assert client.pttl("{singleton}:1:job:a") == -1  # So it could not have expired in the wait.
