"""Reads the broker's or the backend's URL as Celery does, so that it connects whenever Celery does.

Each function gives the URL to use, and keywords for ``redis.Redis``. The URL wins over those.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qs


def of_broker(url: str, conf: Any) -> tuple[str, dict[str, Any]]:
    """Follows kombu's ``Connection``, and ``Channel._connparams`` of its Redis transport."""
    scheme, _, rest = url.partition("://")
    if "socket" in scheme.lower():  # kombu reads nothing but the URL.
        return url, {}
    options = _given(conf, username="broker_user", password="broker_password")
    if ";" not in url:
        options |= _given(conf, port="broker_port")
    tls = conf.broker_use_ssl
    if _has_tls_options(parse_qs(rest.split(";")[0].partition("?")[2])):
        # kombu then uses TLS whatever the scheme, and ignores broker_use_ssl.
        options["ssl"] = True
    elif tls and isinstance(tls, Mapping):
        options |= {"ssl": True, **tls}
    elif scheme.lower() == "rediss":
        if tls:  # Given True rather than a dict, kombu uses no TLS at all.
            return f"redis://{rest}", options
        if not _has_tls_options(conf.get("singleton_lock_options")):
            options["ssl_cert_reqs"] = "none"
    return url, options


def of_backend(url: str, conf: Any) -> tuple[str, dict[str, Any]]:
    """Follows Celery's ``RedisBackend``."""
    parts = {part: f"redis_{part}" for part in ("host", "port", "db", "username", "password")}
    # Celery's backend uses this default port for a Sentinel too.
    options: dict[str, Any] = {"port": 6379}
    options |= _given(conf, credential_provider="redis_backend_credential_provider", **parts)
    if (tls := conf.redis_backend_use_ssl) and isinstance(tls, Mapping):
        options |= {"ssl": True, **tls}
    # The setting may be just the backend's name, "redis", with no "://".
    return (url if "://" in url else f"{url}://"), options


def _given(conf: Any, **settings: str) -> dict[str, Any]:
    """Maps each keyword to the value of the setting that it names, if that is set."""
    return {keyword: conf.get(name) for keyword, name in settings.items() if conf.get(name)}


def _has_tls_options(options: object) -> bool:
    return isinstance(options, Mapping) and any(str(name).startswith("ssl_") for name in options)
