"""A worker on a Redis broker that is full or refuses it something, and its BRPOP."""

import signal

import pytest
from celery import shared_task
from kombu import Exchange, Queue
from kombu.transport import redis as kombu_redis

from celery_singleton_lock import SingletonTask, hold
from harness import release_port, reserve_port
from tests.support import TIMEOUT, journal, wait_until
from tests.support.brokers import on_brokers
from tests.support.deliveries import wait_in_line
from tests.support.stories import deliveries, shut_down, values, work
from tests.worker.brokers.probe import SETTINGS, arrivals, send_waiters

pytestmark = pytest.mark.worker(concurrency=2)


@shared_task(base=SingletonTask, locks=["ledger"])
def post(label, gate=None):
    return work(label, gate)


@shared_task(bind=True)
def ordinary(self):
    work("ordinary")
    return bool(self.request.delivery_info["redelivered"])


def assert_jobs_wait_and_run(celery_setup):
    with hold("ledger"):
        results = [post.delay(number) for number in range(2)]
        wait_in_line(celery_setup, *results)
        assert ordinary.delay().get(TIMEOUT) is False
    assert values(results) == [0, 1]


def wait_for_a_brpop(broker):
    wait_until(lambda: broker.server.client.info("clients")["blocked_clients"], "a BRPOP")


@pytest.mark.leaves_keys
@pytest.mark.settings(**SETTINGS, probe_lease=1)
@on_brokers("redis")
def test_on_a_full_server_a_worker_stays_alive_and_gives_back_every_message(celery_setup, broker):
    def deadline():
        return client.zrange("unacked.holders", 0, 0, withscores=True)[0][1]

    client, worker = broker.server.client, celery_setup.worker
    ids = send_waiters(20)
    arrivals(worker, 20)

    client.config_set("maxmemory", 1)

    before = deadline()
    wait_until(lambda: deadline() > before, "the worker to renew its lease")
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert [each["headers"]["id"] for each in celery_setup.queued()] == ids


@pytest.mark.core
@pytest.mark.worker(pool="solo")
@pytest.mark.settings(broker_transport_options={"polling_interval": TIMEOUT * 2})
@on_brokers("redis")
def test_a_solo_job_that_has_waited_leaves_new_messages_in_their_queue(celery_setup, broker):
    """The long poll makes sure that a BRPOP is open as the job starts."""
    with hold("ledger"):
        first = post.delay("first", "go")
        wait_in_line(celery_setup, first)
    journal.wait_started("first")

    result = ordinary.delay()

    assert broker.counts() == (1, 1)
    journal.open("go")
    assert result.get(TIMEOUT) is False


@pytest.mark.worker(pool="solo")
@on_brokers("redis")
def test_a_solo_workers_line_does_not_starve_ordinary_tasks(celery_setup, broker):
    with hold("ledger"):
        results = [post.delay(0, "go"), *(post.delay(number) for number in range(1, 30))]
        wait_in_line(celery_setup, *results)
    journal.wait_started(0)
    others = [ordinary.delay() for _ in range(3)]

    journal.open("go")

    assert values(others) == [False] * 3
    assert values(results) == list(range(30))
    labels = [run.label for run in journal.runs()]
    assert labels.count("ordinary") == 3
    assert labels[-1] != "ordinary"


@pytest.mark.leaves_keys
@pytest.mark.settings(
    worker_soft_shutdown_timeout=90, broker_transport_options={"polling_interval": TIMEOUT * 2}
)
@on_brokers("redis")
def test_no_brpop_is_open_once_a_soft_shutdown_has_begun(celery_setup, broker):
    post.delay("running", "go")
    journal.wait_started()
    # Celery begins a soft shutdown only if the main process has heard of the job's start.
    inspect = celery_setup.app.control.inspect(limit=1)
    wait_until(lambda: any((inspect.active() or {}).values()), "the job to be active")
    wait_for_a_brpop(broker)
    broker.proxy.latency = 0.2

    celery_setup.worker.signal(signal.SIGQUIT)

    celery_setup.wait_for_log("Initiating Soft Shutdown")
    ordinary.delay()
    assert broker.counts() == (1, 1)


@on_brokers("redis")
def test_a_message_that_cannot_be_filed_goes_back_before_celery_sees_it(celery_setup, broker):
    lost = broker.proxy.drop_reply(b"'unfiled'")

    result = post.delay("unfiled")

    assert lost.wait(TIMEOUT)
    assert result.get(TIMEOUT) == "unfiled"
    assert deliveries(celery_setup, result) == 1
    assert celery_setup.logs().index("broker lost") < celery_setup.logs().index("] received")
    failures = celery_setup.records("broker_write_failed")
    assert any("ConnectionError" in each.message for each in failures)


@pytest.mark.worker(count=0)
@on_brokers("redis")
def test_each_worker_runs_a_job_that_a_fanout_exchange_sends_to_a_shared_queue(
    celery_setup, broker
):
    """On Redis such a queue has no list, and each of its consumers gets each message."""
    queues = {"task_queues": {"news": {"exchange": "news", "exchange_type": "fanout"}}}
    workers = [celery_setup.start_worker(settings=queues) for _ in range(2)]
    client = broker.server.client
    wait_until(lambda: sum(each["psub"] == "1" for each in client.client_list()) == 4, "listeners")

    post.apply_async(["news"], queue=Queue("news", Exchange("news", type="fanout"), "news"))

    journal.wait_ended("news")
    wait_until(lambda: celery_setup.logs().count("] received") == len(workers), "a copy for each")
    assert not client.keys("unacked.*")


# The plain path


@pytest.mark.worker(count=0)
@on_brokers("tls")
def test_an_acl_that_bars_the_scripts_leads_to_the_plain_path(celery_setup, broker):
    def set_rule(rule):
        broker.server.client.execute_command("ACL SETUSER", "app", rule)

    running = celery_setup.start_worker()
    set_rule("-persist")  # The worker has checked its connection by now.
    assert post.delay("barred later").get(TIMEOUT) == "barred later"
    assert running.records("broker_write_failed")
    shut_down(running)

    worker = celery_setup.start_worker()
    wait_for_a_brpop(broker)  # A connection that is cut while idle is replaced unnoticed.
    broker.cut()
    wait_until(lambda: worker.logs().count("Connected to") == 2, "a second connection")

    assert_jobs_wait_and_run(celery_setup)
    (warning,) = worker.records("plain_path")
    assert "refuses its scripts" in warning.message
    assert worker.records("broker_write_failed") == []


class StoresElsewhere(kombu_redis.Transport):
    class Channel(kombu_redis.Channel):
        def _put(self, *args, **options):
            super()._put(*args, **options)


class ConnectsOtherwise(kombu_redis.Transport):
    class Channel(kombu_redis.Channel):
        def _connparams(self, *args, **options):
            return super()._connparams(*args, **options) | {"client_name": "custom"}


class IgnoresPatches(kombu_redis.Transport):
    class Channel(kombu_redis.Channel):
        class QoS(kombu_redis.QoS):
            def __setattr__(self, name, value):
                if name != "can_consume":
                    super().__setattr__(name, value)


class FilesOtherwise(kombu_redis.Transport):
    """Stands for a later kombu, whose own code no longer goes through the patch."""

    def __init__(self, *args, **options):
        def basic_consume(channel, queue, no_ack, callback, *rest, **options):
            def file_and_deliver(message):
                if not no_ack:
                    kombu_redis.QoS.append(channel.qos, message, message.delivery_tag)
                callback(message)

            return KOMBUS_BASIC_CONSUME(channel, queue, True, file_and_deliver, *rest, **options)

        super().__init__(*args, **options)
        kombu_redis.Channel.basic_consume = basic_consume


KOMBUS_BASIC_CONSUME = kombu_redis.Channel.basic_consume


@pytest.mark.worker(count=0)
@pytest.mark.parametrize(
    ("transport", "reason"),
    [
        ("ConnectsOtherwise", None),
        ("StoresElsewhere", "replaces kombu's Channel._put"),
        ("IgnoresPatches", "can_consume of QoS cannot be replaced"),
        ("FilesOtherwise", "without calling QoS.append"),
    ],
)
def test_a_transport_of_the_users_own(celery_setup, transport, reason):
    worker = celery_setup.start_worker(settings={"broker_transport": f"{__name__}:{transport}"})

    assert values([post.delay(0), ordinary.delay()]) == [0, False]
    warnings = [record.message for record in worker.records("plain_path")]
    assert [reason in each for each in warnings] == ([True] if reason else [])


class TestCluster:
    """One node has every slot, as in hosted services that speak the Cluster's protocol."""

    @pytest.fixture
    def node(self, start_redis):
        bus = reserve_port()
        node = start_redis(config=f"cluster-enabled yes\ncluster-port {bus}")
        node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        wait_until(lambda: node.client.cluster("INFO")["cluster_state"] == "ok", "the slots")
        yield node
        release_port(bus)

    @pytest.fixture
    def extra_settings(self, node, redis_server):
        keys = ("unacked", "unacked_index", "unacked_mutex")
        return {
            "broker_url": node.url,
            "broker_transport_options": {f"{key}_key": f"{{jobs}}{key}" for key in keys},
            "singleton_lock_url": redis_server.url,
            "task_default_queue": "{jobs}",
            "worker_enable_remote_control": False,
        }

    def test_hash_tags_in_the_names_are_enough_to_hold_messages(self, celery_setup, node):
        assert_jobs_wait_and_run(celery_setup)
        assert celery_setup.records("plain_path") == []
        wait_until(lambda: not node.client.keys("*unacked*"), "the acknowledgements")
