"""Calls whose headers differ ask for different things, wherever the header is added."""

import logging
import os
from collections import Counter
from contextvars import ContextVar, copy_context
from types import SimpleNamespace

import pytest
from celery import Celery, current_task, shared_task, signals
from celery.app.amqp import AMQP
from celery.exceptions import TaskRevokedError

from celery_singleton_lock import ConfigurationError, DuplicateTask, SingletonTask, hold
from celery_singleton_lock.merging import variants
from tests.support import TIMEOUT, apps, journal
from tests.support.deliveries import wait_in_line, wait_until_settled
from tests.support.lines import LONG_TTL
from tests.support.records import logged

pytestmark = [
    pytest.mark.settings(singleton_lock_ttl=LONG_TTL),
    pytest.mark.worker(count=0, concurrency=2),
]

WAYS = ["apply_async", "send_task", "receiver", "router"]
each_way = pytest.mark.parametrize("way", WAYS)

current_tenant = ContextVar("current_tenant", default=None)


def tenant_header():
    """Only some calls get the header: those that are made for a tenant."""
    tenant = current_tenant.get() or (current_task and current_task.request.get("tenant"))
    return {"tenant": tenant} if tenant else {}


class TenantApp(Celery):
    def send_task(self, *args, headers=None, **options):
        return super().send_task(*args, headers=(headers or {}) | tenant_header(), **options)


def add_tenant(headers, **_):
    headers.update(tenant_header())


def route_by_tenant(*_, **__):
    return {"headers": tenant_header()}


def route_and_change_the_options(_name, _args, _kwargs, options, **_):
    options.setdefault("headers", {}).update(tenant_header())


@signals.worker_init.connect
def add_tenant_to_retries(**_):
    if os.environ.get("TENANT_BY") == "receiver":
        signals.before_task_publish.connect(add_tenant)


@pytest.fixture(autouse=True)
def no_earlier_calls():
    variants._last_call.clear()


@pytest.fixture
def way():
    return "apply_async"


@pytest.fixture(autouse=True)
def adding_the_header(request, way, monkeypatch):
    monkeypatch.setenv("TENANT_BY", way)
    if way == "send_task":
        monkeypatch.setattr(apps, "Celery", TenantApp)
    elif way == "receiver":
        signals.before_task_publish.connect(add_tenant)
    elif way == "router":
        request.getfixturevalue("app").conf.task_routes = [route_by_tenant]
    yield
    signals.before_task_publish.disconnect(add_tenant)


@pytest.fixture
def call(way):
    def call(task, tenant, *args, **options):
        token = current_tenant.set(tenant)
        try:
            if way == "apply_async":
                options["headers"] = options.get("headers", {}) | tenant_header()
            return task.apply_async(args, **options)
        finally:
            current_tenant.reset(token)

    return call


def serve(task, label, gate=None, **details):
    tenant = task.request.get("tenant")
    journal.work(label, gate=gate, tenant=tenant, **details)
    return tenant


@shared_task(base=SingletonTask, bind=True)
def report(self, label="report", gate=None):
    return serve(self, label, gate)


@shared_task(base=SingletonTask, bind=True, ignore_result=True)
def notify(self):
    serve(self, "notify")


@shared_task(base=SingletonTask, bind=True, on_duplicate="raise")
def strict(self, gate=None):
    return serve(self, "strict", gate)


@shared_task(base=SingletonTask, bind=True, on_duplicate="rerun")
def reindex(self):
    return serve(self, "reindex")


@shared_task(base=SingletonTask, bind=True, on_duplicate="latest", unique_on=[])
def save(self, text):
    return [serve(self, "save"), text]


@shared_task(base=SingletonTask, bind=True, on_duplicate="wait")
def post(self):
    return serve(self, "post")


@shared_task(base=SingletonTask, bind=True, min_interval=600)
def seldom(self):
    return serve(self, "seldom")


@shared_task(base=SingletonTask, bind=True, locks=["disk"])
def export(self):
    return serve(self, "export")


@shared_task(base=SingletonTask, bind=True)
def flaky(self):
    tenant = serve(self, "flaky")
    if not self.request.retries:
        raise self.retry(countdown=1)
    return tenant


@shared_task(base=SingletonTask, bind=True)
def backs_off(self):
    if (tenant := serve(self, "backs off")) == "north":
        raise self.retry(countdown=600)
    return tenant


@shared_task
def ordinary():
    pass


def values(results):
    return [result.get(TIMEOUT) for result in results]


def served(label):
    return sorted((run.details["tenant"] for run in journal.runs(label)), key=str)


# Wherever the header is added


@each_way
def test_queued_calls_are_merged_for_each_tenant_under_every_policy(
    celery_setup, redis_server, call
):
    tenants = [None, "north", "south", "north", None, "south"]
    reports = [call(report, tenant) for tenant in tenants]
    header_first = [call(report, tenant, "header first") for tenant in ("north", None)]
    reruns = [call(reindex, tenant) for tenant in tenants]
    posts = [call(post, tenant) for tenant in tenants]
    for tenant in tenants:
        call(notify, tenant)
    older = [call(save, tenant, "older") for tenant in tenants[:3]]
    newer = call(save, "north", "newer")
    celery_setup.start_worker()

    assert values(reports) == values(reruns) == values(posts) == tenants
    assert values(header_first) == ["north", None]
    assert values([older[0], newer, older[2]]) == [
        [None, "older"],
        ["north", "newer"],
        ["south", "older"],
    ]
    with pytest.raises(TaskRevokedError):
        older[1].get(TIMEOUT)
    wait_until_settled(redis_server)
    for label in ("report", "reindex", "notify", "save"):
        assert served(label) == [None, "north", "south"], label
    assert [result.joined for result in reports] == [False] * 3 + [True] * 3
    assert [result.id for result in reports[3:]] == [reports[n].id for n in (1, 0, 2)]


@each_way
def test_another_tenant_waits_for_a_running_job_and_keeps_its_header(
    celery_setup, redis_server, call, caplog
):
    celery_setup.start_worker()
    north = call(report, "north", "report", "go")
    journal.wait_started("report")
    south, again = (call(report, tenant, "report", "go") for tenant in ("south", "north"))

    assert (south.joined, again.joined, again.id) == (False, True, north.id)
    wait_in_line(celery_setup, south)
    with hold("disk", app=celery_setup.app):
        exports = [call(export, tenant) for tenant in ("north", "south")]
        wait_in_line(celery_setup, *exports)
    journal.open("go")

    assert values([north, south, again]) == ["north", "south", "north"]
    assert values(exports) == ["north", "south"]
    wait_until_settled(redis_server)
    assert served("report") == ["north", "south"]
    assert journal.max_overlap("report") == 1
    warnings = str(logged(caplog, "header") + celery_setup.records("header"))
    assert [name for name in ("north", "south") if name in warnings] == []


@pytest.mark.parametrize("way", WAYS[:3])
def test_raise_and_min_interval_and_retries_count_each_tenant_apart(
    celery_setup, redis_server, call
):
    def refused_for(tenant):
        with pytest.raises(DuplicateTask) as caught:
            call(strict, tenant, "go")
        return caught.value.task_id

    tenants = ["north", None, "south"]
    stricts = [call(strict, tenant, "go") for tenant in tenants]
    assert [refused_for(tenant) for tenant in tenants] == [result.id for result in stricts]
    celery_setup.start_worker()
    journal.wait_started("strict")
    assert [refused_for(tenant) for tenant in tenants] == [result.id for result in stricts]
    journal.open("go")
    assert values(stricts) == tenants

    # North is in its backoff when the others call.
    retried = [call(flaky, "north")]
    celery_setup.wait_for_log(f"[{retried[0].id}] retry")
    retried += [call(flaky, tenant) for tenant in tenants[1:]]

    # The interval of one tenant's run outlasts the runs of others.
    assert [call(seldom, tenant).get(TIMEOUT) for tenant in tenants * 2] == tenants * 2
    assert values(retried) == tenants
    wait_until_settled(redis_server)
    assert served("strict") == served("seldom") == [None, "north", "south"]
    assert served("flaky") == [None, None, "north", "north", "south", "south"]


@pytest.mark.leaves_keys
@pytest.mark.parametrize("way", ["apply_async", "receiver"])
def test_a_call_joins_only_its_own_tenants_backoff(celery_setup, call):
    celery_setup.start_worker()
    north = call(backs_off, "north")
    celery_setup.wait_for_log(f"[{north.id}] retry")

    again, south = call(backs_off, "north"), call(backs_off, "south")

    assert (again.id, south.joined) == (north.id, False)
    assert south.get(TIMEOUT) == "south"
    assert served("backs off") == ["north", "south"]


@pytest.mark.leaves_keys
@pytest.mark.parametrize("router", [route_by_tenant, route_and_change_the_options])
def test_a_router_is_asked_once_for_each_call_and_a_duplicate_sends_no_message(
    celery_setup, router
):
    asked = []
    celery_setup.app.conf.task_routes = [lambda *a, **k: asked.append(1) or router(*a, **k)]

    def call(tenant):
        current_tenant.set(tenant)
        return report.delay()

    results = [copy_context().run(call, tenant) for tenant in ("north", "south") * 2]

    assert [result.id for result in results[2:]] == [result.id for result in results[:2]]
    assert sorted(m["headers"]["tenant"] for m in celery_setup.queued()) == ["north", "south"]
    assert len(asked) == 4


class TenantAMQP(AMQP):
    @property
    def router(self):
        inner = super().router

        def route(*args, **kwargs):
            return inner.route(*args, **kwargs) | {"headers": {"tenant": current_tenant.get()}}

        return SimpleNamespace(route=route)


@pytest.mark.leaves_keys
def test_a_router_that_the_apps_amqp_class_wraps_keeps_tenants_apart(redis_server):
    def body(): ...

    def call(tenant):
        current_tenant.set(tenant)
        return task.delay().joined

    with Celery(broker=redis_server.url, amqp=TenantAMQP, set_as_current=False) as app:
        task = app.task(body, base=SingletonTask, name="wrapped router", shared=False)

        assert not any(copy_context().run(call, tenant) for tenant in ("north", "south", "east"))


@pytest.mark.leaves_keys
def test_headers_in_a_table_of_routes_are_sent_unless_the_call_has_its_own(celery_setup):
    celery_setup.app.conf.task_routes = {"*": {"headers": {"tenant": "north"}}}

    for task in (report, post, ordinary):
        task.delay()
        task.apply_async(headers={"locale": "fr"})

    sent = Counter(m["headers"].get("tenant") for m in celery_setup.queued())
    assert sent == {"north": 3, None: 3}


# Which headers count


@pytest.mark.leaves_keys
def test_a_duplicate_with_the_same_headers_sends_no_message(celery_setup):
    first = report.apply_async(headers={"user": {"id": 1, "role": "a"}, "locale": "fr"})
    again = report.apply_async(headers={"locale": "fr", "user": {"role": "a", "id": 1}})

    assert (again.id, again.joined) == (first.id, True)
    assert len(celery_setup.queued()) == 1


@pytest.mark.leaves_keys
def test_any_difference_in_a_custom_header_keeps_calls_apart(celery_setup):
    each = [{}, {"a": 1}, {"a": "1"}, {"a": 0}, {"a": [1]}, {"b": 1}, {"a": 1, "b": 1}, {"é": "é"}]
    each += [{name: 1} for name in ("send_at", "as_of", "start_time", "tenant_ts")]

    results = [report.apply_async(headers=dict(headers)) for headers in each]

    assert [headers for headers, result in zip(each, results, strict=True) if result.joined] == []
    assert len(celery_setup.queued()) == len(each)


@pytest.mark.leaves_keys
def test_tracing_and_correlation_headers_and_stamps_do_not_count(celery_setup, caplog):
    names = [
        *("traceparent", "tracestate", "baggage"),
        *("sentry-trace", "sentry-task-enqueued-time", "sentry-monitor-start-timestamp-s"),
        *("x-datadog-trace-id", "x-datadog-parent-id", "x-datadog-tags", "newrelic"),
        *("__django_structlog__", "request_id", "x-request-id", "X-Request-ID"),
        *("X-Correlation-ID", "CORRELATION_ID", "periodic_task_name", "celery_beat_task"),
        *("x-death", "x-delivery-count", "timestamp_in_ms"),
        *("scout_task_start", "enqueued_at", "published_at", "sent_at", "queuedAt", "timestamp"),
        *("X-Request-Start", "x-queue-start", "publish_time", "__task_sent_time__", "sent_at_ms"),
        *("run_at", "time_sent", "creation_time", "published_at_unix", "enqueue_time_epoch"),
        *("sent_datetime", "timeEnqueued"),
    ]
    report.delay()

    apart = [name for name in names if not report.apply_async(headers={name: "1"}).joined]

    assert apart == []
    assert report.apply_async(headers={"headers": {"sentry-trace": "1"}}).joined
    assert report.s().stamp(batch="monday").delay().joined
    assert len(celery_setup.queued()) == 1
    assert logged(caplog, "header") == []


# The setting


@each_way
@pytest.mark.settings(singleton_lock_headers=["tenant"])
def test_tenants_in_a_listed_header_run_side_by_side(celery_setup, redis_server, call, caplog):
    celery_setup.start_worker()
    north, south = (call(report, tenant, "report", "go") for tenant in ("north", "south"))
    journal.wait_started("report", count=2)
    again = call(report, "south", "report", "go", headers={"locale": "fr", "tenant": "south"})
    journal.open("go")

    assert values([north, south, again]) == ["north", "south", "south"]
    assert again.id == south.id
    wait_until_settled(redis_server)
    assert served("report") == ["north", "south"]
    assert logged(caplog, "header") == celery_setup.records("header") == []


@each_way
@pytest.mark.leaves_keys
@pytest.mark.settings(singleton_lock_headers=[])
def test_with_an_empty_list_no_header_counts(celery_setup, call, caplog):
    north, south = call(report, "north"), call(report, "south")

    assert (south.id, south.joined) == (north.id, True)
    assert len(celery_setup.queued()) == 1
    assert logged(caplog, "header") == []


@pytest.mark.leaves_keys
@pytest.mark.parametrize(
    ("typed", "counted"),
    [
        ("tenant", ["tenant"]),
        ("tenant,locale", ["tenant", "locale"]),
        (" tenant, locale ", ["tenant", "locale"]),
        (("tenant", "x-request-id"), ["tenant", "x-request-id"]),
    ],
    ids=str,
)
def test_exactly_the_listed_headers_count_however_the_list_is_typed(app, typed, counted):
    app.conf.singleton_lock_headers = typed
    report.delay()

    names = ["tenant", "locale", "x-request-id", "t"]
    assert [n for n in names if not report.apply_async(headers={n: "1"}).joined] == counted


@pytest.mark.parametrize("wrong", [7, True, ["tenant", 7]], ids=str)
def test_a_setting_that_is_no_list_of_names_is_refused(app, wrong):
    app.conf.singleton_lock_headers = wrong

    with pytest.raises(ConfigurationError, match="singleton_lock_headers") as caught:
        report.delay()
    assert "there is no setting" not in str(caught.value)


# The warning. It comes once in a process, so each test has header names of its own.


@pytest.mark.leaves_keys
def test_each_header_that_keeps_calls_apart_is_named_once_and_without_its_value(app, caplog):
    report.apply_async(headers={"x-shop": "secret-0", "x-permit": "secret-0", "x-same": "secret"})
    assert logged(caplog, "header") == []

    for shop, permit in [(1, 0), (2, 0), (0, 1), (3, 3)]:
        headers = {"x-shop": f"secret-{shop}", "x-permit": f"secret-{permit}", "x-same": "secret"}
        report.apply_async(headers=headers)
        report.apply_async(["another job"], headers=headers)

    warnings = logged(caplog, "header")
    named = [[n for n in ("x-shop", "x-permit", "x-same") if n in w.message] for w in warnings]
    assert named == [["x-shop"], ["x-permit"]]
    assert {warning.levelno for warning in warnings} == {logging.WARNING}
    assert all("singleton_lock_headers" in warning.message for warning in warnings)
    assert "secret" not in str(warnings)


def test_a_header_that_only_the_worker_sees_is_named_there(celery_setup):
    app = celery_setup.app
    celery_setup.start_worker(pool="threads")
    sent = [
        app.send_task(report.name, ["report", "go"], headers={"tenant": f"secret-{n}"})
        for n in range(3)
    ]
    celery_setup.wait_for_record("waiting", count=2)
    journal.open("go")

    assert values(sent) == ["secret-0", "secret-1", "secret-2"]
    (warning,) = celery_setup.records("header")
    assert "tenant" in warning.message
    assert "secret" not in str(warning)
