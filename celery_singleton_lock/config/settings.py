"""The app's settings, checked once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..errors import ConfigurationError
from . import inherited_url, setting_names, values

if TYPE_CHECKING:
    from celery import Celery

DEFAULT_TTL = 30.0
DEFAULT_VISIBILITY = 3600.0
#: Seconds by which a copy may arrive after the visibility timeout. Kombu looks for timed-out
#: messages only now and then, and the copy then waits in its queue.
_REDELIVERY_MARGIN = 600
_REDIS_SCHEMES = {"redis", "rediss", "redis+socket", "socket", "sentinel"}
_INHERITED_TRANSPORT_OPTIONS = ("master_name", "sentinel_kwargs", "credential_provider")


@dataclass(frozen=True)
class Settings:
    url: str = field(repr=False)
    #: The setting that the URL comes from.
    source: str
    #: Keywords for ``redis.Redis``, and ``master_name`` and ``sentinel_kwargs`` for Sentinel.
    options: Mapping[str, Any] = field(repr=False)
    #: What every key starts with: one hash tag, then the format's version.
    prefix: str
    ttl: float
    allow_eviction: bool = False
    #: Seconds after which the broker may deliver an unacknowledged message again.
    visibility: float = DEFAULT_VISIBILITY
    #: The headers that are part of a job's identity, if the app has named them.
    headers: tuple[str, ...] | None = None
    #: The part of ``options`` that ``singleton_lock_options`` gave.
    own_options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def heartbeat_interval(self, ttl: float) -> float:
        """Seconds between renewals of a lease of ``ttl`` seconds: a third of it.

        A lease that is longer than the app's is renewed as often as the app's. After Redis has lost
        its data, its holder must restore it within the grace period, which is one such lease.
        """
        return min(ttl, self.ttl) / 3

    @cached_property
    def marker_ttl(self) -> float:
        """Seconds for which a marker is kept: until any copy of its message must have arrived."""
        return max(self.visibility, DEFAULT_VISIBILITY) + _REDELIVERY_MARGIN

    @classmethod
    def of(cls, app: Celery) -> Settings:
        conf = app.conf
        setting_names.refuse_unread(conf)
        source, url, inherited, shared_prefix = _find_redis(conf)
        options = conf.get("singleton_lock_options") or {}
        if not isinstance(options, Mapping):
            raise ConfigurationError("singleton_lock_options must be a dict of redis-py's options")
        prefix = conf.get("singleton_lock_prefix") or "singleton"
        if not isinstance(prefix, str) or prefix.startswith("}"):
            raise ConfigurationError("singleton_lock_prefix must be a string not starting with '}'")
        eviction = conf.get("singleton_lock_allow_eviction") or False
        wants_holding_queues(conf)  # A wrong value fails here, with the other settings.
        visibility = (conf.broker_transport_options or {}).get("visibility_timeout")
        return cls(
            url=url,
            source=source,
            options={**inherited, **options},
            own_options=options,
            prefix=f"{shared_prefix}{{{prefix}}}:1:",
            ttl=default_ttl(conf),
            allow_eviction=values.flag("singleton_lock_allow_eviction", eviction),
            visibility=float(visibility or DEFAULT_VISIBILITY),
            headers=values.header_names(
                "singleton_lock_headers", conf.get("singleton_lock_headers")
            ),
        )


def default_ttl(conf: Any) -> float:
    if (ttl := conf.get("singleton_lock_ttl")) in (None, ""):
        return DEFAULT_TTL
    return values.seconds("singleton_lock_ttl", ttl, values.SHORTEST_LEASE)


def wants_holding_queues(conf: Any) -> bool:
    """Whether a worker declares a holding queue beside each of its RabbitMQ queues."""
    name = "singleton_lock_holding_queues"
    return (wanted := conf.get(name)) in (None, "") or values.flag(name, wanted)


def _text(url: Any) -> str:
    """A URL setting as one string. Celery also takes a list of URLs to fail over between."""
    return (";".join(url) if isinstance(url, (list, tuple)) else str(url or "")).strip()


def _find_redis(conf: Any) -> tuple[str, str, dict[str, Any], str]:
    """Finds the Redis for the locks: ``singleton_lock_url``, else the broker, else the result
    backend.

    Returns the setting's name, its URL, the options that go with it, and its ``global_keyprefix``.
    Apps that share a server and are kept apart by that prefix must not share their jobs either.
    """
    if url := _text(conf.get("singleton_lock_url")):
        return "singleton_lock_url", url, {}, ""
    for source, url, transport, read in (
        (
            "broker_url",
            _text(conf.broker_url or conf.broker_write_url),
            conf.broker_transport_options or {},
            inherited_url.of_broker,
        ),
        (
            "result_backend",
            _text(conf.result_backend),
            conf.result_backend_transport_options or {},
            inherited_url.of_backend,
        ),
    ):
        if url.partition("://")[0].lower() in _REDIS_SCHEMES:
            address, options = read(url, conf)
            options |= {
                name: transport[name]
                for name in _INHERITED_TRANSPORT_OPTIONS
                if transport.get(name)
            }
            return source, address, options, transport.get("global_keyprefix") or ""
    raise ConfigurationError(
        "SingletonTask needs a Redis server, and neither the broker nor the result backend "
        "is one. Set singleton_lock_url, for example to 'redis://my-host:6379/0'."
    )
