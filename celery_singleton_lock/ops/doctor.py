"""Checks the server and the app's settings. A finding that is not "ok" says what to change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from shlex import quote
from statistics import median
from typing import TYPE_CHECKING, Any, Literal

from celery.schedules import crontab, maybe_schedule

from ..config import review
from ..config.options import Options
from ..config.settings import wants_holding_queues
from ..merging.requirements import shares_results, stores_results
from ..store import Store, Unavailable, admin, store_of
from ..worker.brokers import holding_queues
from . import django_caches, words

if TYPE_CHECKING:
    from celery import Celery


@dataclass(frozen=True)
class Finding:
    #: A fault breaks a promise or stops jobs. A warning costs time or messages.
    level: Literal["ok", "warning", "fault"]
    check: str
    found: str
    advice: str = ""


def _check(name: str, found: str, advice: str, *, warn: object, fault: object = False) -> Finding:
    """A finding whose level follows from the two conditions. One that is "ok" has no advice."""
    if warn or fault:
        return Finding("fault" if fault else "warning", name, found, advice)
    return Finding("ok", name, found)


def examine(app: Celery) -> list[Finding]:
    store, findings = store_of(app), list[Finding]()
    try:
        findings.extend(_server(store))
    except Unavailable as error:
        found = f"{store.server.address.describe(store.server.node)} cannot be used: {error}"
        advice = f"Check that {store.settings.source} names a master that is up and runs scripts."
        findings.append(Finding("fault", "server", found, advice))
    return [*findings, *_app(app, store.settings.visibility)]


def _server(store: Store) -> Iterator[Finding]:
    """Checks the connection to Redis, and what is stored under the prefix."""
    store.pool.read_epoch()
    server, settings = store.server, store.settings
    where = f"{server.address.describe(server.node)}, from {settings.source}"
    yield Finding("ok", "server", f"{where}, prefix {settings.prefix}")
    latency = median(admin.round_trip(store) for _ in range(9)) * 1000
    advice = "Each call and each job pays this twice. Use a server nearer to the app."
    yield _check("latency", f"{latency:.2f} ms", advice, warn=latency > 50)
    if server.info:
        yield from _info(store, server.info)
    else:
        advice = "Allow INFO, or check that maxmemory-policy is noeviction or volatile-*."
        yield Finding("warning", "info", "the server bars INFO, so little can be checked", advice)
    yield from _caches(store)

    outcomes = Counter(outcome for page in admin.sweep(store, dry_run=True) for _, outcome in page)
    found = f"{outcomes.total():,} in all, {outcomes['deleted']:,} lapsed, "
    found += f"{outcomes['repaired']:,} with a missing or unwanted TTL"
    yield _check("keys", found, "Run `singleton sweep`.", warn=outcomes["repaired"])
    if outcomes["foreign"]:
        found = f"{words.count(outcomes['foreign'], 'key')} under the prefix with no deadline"
        advice = "`singleton sweep --dry-run` names them. Delete them, or change the prefix."
        yield Finding("warning", "keys", found, advice)
    snapshot = admin.look_at_all(store)
    for pause in snapshot.pauses:
        target = quote(pause.lock or pause.task or "")
        advice = f"Its jobs wait. To end that, run `singleton resume {target}`."
        yield Finding("warning", "pause", words.pause(pause), advice)
    if grace := snapshot.grace:
        advice = "Wait. If it happens often, find what restarts or flushes the server."
        yield Finding("warning", "grace", words.grace(grace), advice)


def _caches(store: Store) -> Iterator[Finding]:
    """Warns of each Django cache whose ``clear()`` would delete the locks."""
    for alias, is_shared in django_caches.compare_with_locks(store):
        cache = f"Django's cache {alias!r}"
        if isinstance(is_shared, Exception):  # The error's text could have a password in it.
            found = f"{cache} cannot be reached ({type(is_shared).__name__})"
            advice = "Check that its LOCATION has another server or database number than the locks."
            yield Finding("warning", "cache", found, advice)
        elif is_shared:
            found = f"{cache} is in the locks' database, so cache.clear() deletes the locks"
            if store.settings.source == "broker_url":
                found += " and the queued messages"
            advice = "Give its LOCATION another database number. A KEY_PREFIX does not help."
            yield Finding("warning", "cache", found, advice)
        else:
            yield Finding("ok", "cache", f"{cache} is not in the locks' database")


def _info(store: Store, info: Mapping[str, str]) -> Iterator[Finding]:
    """Checks the server's version, memory, persistence and role, from its ``INFO``."""
    valkey = info.get("valkey_version")
    version = valkey or info.get("redis_version", "unknown")
    found, old = f"{'Valkey' if valkey else 'Redis'} {version}", version[:2] in ("2.", "3.", "4.")
    yield _check("version", found, "Use Redis 5 or later.", warn=False, fault=old)

    policy, evicts = info.get("maxmemory_policy", "unknown"), store.server.evicts_locks()
    found = f"{policy}: a lock can be evicted while its job runs" if evicts else policy
    if policy.startswith("allkeys") and not evicts:
        found += ", which evicts nothing while no maxmemory is set"
    advice = "Set maxmemory-policy to noeviction or volatile-*, or use another server."
    fault = evicts and not store.settings.allow_eviction
    if unknown := "maxmemory_policy" not in info:
        advice = "INFO names no policy. Check with the server's provider that it evicts no keys."
    yield _check("eviction", found, advice, warn=evicts or unknown, fault=fault)
    evicted = int(info.get("evicted_keys", 0))
    advice = "The server has been full, and results may have been lost. Raise maxmemory."
    yield _check("evicted keys", f"{evicted:,}", advice, warn=evicted)

    used, most = (int(info.get(name, 0)) / 2**20 for name in ("used_memory", "maxmemory"))
    limit = "no limit" if "maxmemory" in info else "limit unknown"
    found = f"{used:,.1f} MB of {most:,.1f} MB" if most else f"{used:,.1f} MB, {limit}"
    advice = "A full server grants no locks unless it can evict. Raise maxmemory."
    full = 0 < most <= used and policy == "noeviction"
    yield _check("memory", found, advice, warn=0 < 0.9 * most < used, fault=full)

    failed = "err" in (info.get("rdb_last_bgsave_status"), info.get("aof_last_write_status"))
    found = "AOF" if info.get("aof_enabled") == "1" else "no AOF; holders restore their locks"
    advice = "Redis may refuse writes until it can save. Check its disk and its log."
    yield _check("persistence", "the last save failed" if failed else found, advice, warn=failed)

    replica = info.get("role") == "slave"
    found = f"master with {words.count(int(info.get('connected_slaves', 0)), 'replica')}"
    advice = f"Point {store.settings.source} at the master, or at Sentinel."
    yield _check("replication", "a replica" if replica else found, advice, warn=0, fault=replica)


def _app(app: Celery, visibility: float) -> Iterator[Finding]:
    """Checks the app's tasks and settings. ``visibility`` is the broker's visibility timeout."""
    conf = app.conf
    tasks = {
        name: task
        for name, task in sorted(app.tasks.items())
        if hasattr(task, "singleton_options") and task.singleton_options.takes_locks
    }
    advice = "Give a task base=SingletonTask, and see that the app given to -A imports it."
    yield _check("tasks", words.count(len(tasks), "singleton task"), advice, warn=not tasks)
    for each in review.ignored_input(app):
        yield Finding(
            "fault" if each.stops_jobs else "warning", each.check, each.found, each.advice
        )
    for task in tasks.values():
        yield from _positions(task.singleton_options)
    if conf.task_always_eager:
        yield Finding("warning", "eager", "nothing locks", "Turn task_always_eager off.")
    merging = (task for task in tasks.values() if task.singleton_options.policy.merges)
    if any(stores_results(task) and not shares_results(task) for task in merging):
        advice = "Use a result_backend that all callers can read, such as Redis."
        yield Finding("warning", "results", "a joined call cannot read its result", advice)

    if tasks and str(conf.broker_url).startswith(("amqp", "pyamqp")):
        yield from _queue_limits(app)

    redelivers = str(conf.broker_url).startswith(("redis", "sentinel", "sqs"))
    for name, task in tasks.items():
        limits: tuple[Any, ...] = (task.time_limit, conf.task_time_limit, task.soft_time_limit)
        # With spans_workflow, max_hold covers the whole workflow, and so is no limit on one
        # message.
        own = task.singleton_options
        limits += (conf.task_soft_time_limit, None if own.spans_workflow else own.max_hold)
        limit = float(next(filter(None, limits), 0))
        if redelivers and limit >= visibility:
            found = (
                f"{name} may run for {limit:g} s, and messages come again after {visibility:g} s"
            )
            advice = f"Raise visibility_timeout in broker_transport_options above {limit:g}."
            yield Finding("warning", "visibility", found, advice)

    for name, entry in conf.beat_schedule.items():
        task, period = tasks.get(entry.get("task")), _period(entry.get("schedule"))
        drops = task and task.singleton_options.policy.joins_running
        if task and drops and period and 0.9 < task.singleton_options.min_interval / period < 1.1:
            found = f"{name!r} ticks every {period:g} s, which is about {task.name}'s min_interval"
            advice = (
                f"A tick that is a little early is dropped. Set min_interval to {0.75 * period:g}."
            )
            yield Finding("warning", "min_interval", found, advice)


def _queue_limits(app: Celery) -> Iterator[Finding]:
    """Warns of RabbitMQ queues that can drop a job. Only the limits that the app declares can be
    seen here, and not those that a policy on the server sets.
    """
    for name, queue in sorted(app.amqp.queues.items()):
        limits = holding_queues.declared_limits(queue)
        if wants_holding_queues(app.conf) and holding_queues.can_have_holding_queue(queue):
            # Only a task's own requeues and its workers' deaths count toward a delivery limit.
            limits = [limit for limit in limits if limit != "x-delivery-limit"]
            dropped = "a job that no worker has fetched"
        else:
            dropped = "a job that is queued or has waited for a lock"
        if limits:
            found = f"{name!r} has {' and '.join(limits)}, so RabbitMQ can drop {dropped}"
            advice = (
                "The calls that joined such a job are lost with it. If that matters, route "
                "singleton tasks to a durable queue without limits."
            )
            yield Finding("warning", "queue limits", found, advice)


def _positions(options: Options) -> Iterator[Finding]:
    """Warns if an option uses a positional argument that a decorator may have moved."""
    identity, wrappers = options.identity, options.identity.parameters.wrappers
    all_count = identity.is_whole and options.policy.excludes
    if names := ", ".join(identity.parameters.at_risk(all_count=all_count)):
        moves = "moves" if wrappers.understood else "may move"
        found = f"{options.name} depends on the position of {names}, "
        found += f"and its wrapper {moves} arguments: {', '.join(wrappers.may_move)}"
        advice = (
            "Make each keyword-only, or set the decorator's wrapper.__signature__ to the "
            "parameters that callers give."
        )
        yield Finding("warning", "positions", found, advice)


def _period(schedule: Any) -> float | None:
    """The shortest time between two ticks, if that is known."""
    if isinstance(schedule, crontab):
        ticks = sorted(60 * hour + minute for hour in schedule.hour for minute in schedule.minute)
        return float(60 * min(b - a for a, b in pairwise([*ticks, ticks[0] + 24 * 60])))
    return getattr(maybe_schedule(schedule), "seconds", None)
