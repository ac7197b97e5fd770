"""From a URL to a connection with the one server that holds the keys."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
from kombu.utils.imports import symbol_by_name
from redis.backoff import NoBackoff
from redis.connection import URL_QUERY_ARGUMENT_PARSERS, parse_url
from redis.crc import key_slot
from redis.retry import Retry

from ..config.settings import Settings
from ..errors import ConfigurationError

Node = tuple[str, int]

_SCHEMES = {
    "redis": "redis",
    "rediss": "rediss",
    "redis+socket": "unix",
    "socket": "unix",
    "unix": "unix",
    "sentinel": "redis",
    "redis+cluster": "redis",
    "rediss+cluster": "rediss",
}
# What a broker's or backend's URL may pass on. The rest tunes Celery's own client.
_INHERITED = re.compile(r"ssl.*|host|port|db|username|password|credential_provider|unix_.*")


class _Credentials(redis.CredentialProvider):
    """A provider that cannot fetch its token is one more way for Redis to be out of reach."""

    def __init__(self, provider: redis.CredentialProvider) -> None:
        self._provider = provider

    def get_credentials(self) -> tuple[str] | tuple[str, str]:
        try:
            return self._provider.get_credentials()
        except Exception as error:
            raise redis.ConnectionError(f"credential_provider: {type(error).__name__}") from None


def _typed(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options from the environment are strings. They are read as they would be in a URL."""
    typed = dict(options)
    for name, read in URL_QUERY_ARGUMENT_PARSERS.items():
        if isinstance(typed.get(name), str):
            try:
                typed[name] = read(typed[name])  # type: ignore[operator]
            except ValueError as error:
                raise ConfigurationError(f"{name} in singleton_lock_options: {error}") from None
    return typed


class Address:
    """One server, the master that Sentinel names, or the Cluster node that has the hash tag."""

    def __init__(self, settings: Settings) -> None:
        self._scheme = settings.url.partition("://")[0].lower()
        self._slot = key_slot(settings.prefix.encode())
        self._options, self._nodes = self._read(settings)
        self._master = self._options.pop("master_name", None)
        timeout = min(2.0, max(0.5, settings.ttl / 4))
        self._base = {
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "protocol": 2,
            "retry": Retry(NoBackoff(), 0),
        }
        self._sentinel_options = _typed(self._options.pop("sentinel_kwargs", None) or {})
        #: Whether the server can change while the old one still answers.
        self.moves = self._scheme == "sentinel"
        if self.moves and not self._master:
            raise ConfigurationError(
                f"{settings.source} names Sentinel, which needs a master_name: put it in "
                "singleton_lock_options, or in the transport options that go with that URL"
            )
        try:
            self.max_connections = int(self._options.pop("max_connections", None) or 10)
            self.connection(self._nodes[0])
            self.connection(self._nodes[0], self._sentinel_options)
        except (TypeError, ValueError, redis.RedisError) as error:
            raise ConfigurationError(
                f"an option in {settings.source} or singleton_lock_options is wrong: {error}"
            ) from None

    def _read(self, settings: Settings) -> tuple[dict[str, Any], list[Node]]:
        urls = [url for url in settings.url.split(";") if url.strip()]
        if self._scheme not in _SCHEMES:
            schemes = ", ".join(f"{scheme}://" for scheme in _SCHEMES)
            raise ConfigurationError(f"{settings.source} must start with one of {schemes}")
        if self._scheme != "sentinel" and "cluster" not in self._scheme:
            if settings.url.count("://") > 1 and len(urls) > 1:
                raise ConfigurationError(
                    f"{settings.source} lists several servers, and locks need exactly one: "
                    "set singleton_lock_url to one server, to Sentinel or to a Cluster"
                )
            urls = [settings.url]
        try:
            parsed = [self._parse(url, settings.source) for url in urls]
        except ValueError:  # Its message can quote a password.
            raise ConfigurationError(
                f"{settings.source} is not a valid Redis URL. Check its port and database number, "
                "and percent-encode special characters in its password."
            ) from None
        options = {**_typed(settings.options), **parsed[0]}
        if isinstance(provider := options.get("credential_provider"), str):
            try:
                options["credential_provider"] = symbol_by_name(provider)()
            except (ImportError, AttributeError, ValueError) as error:
                raise ConfigurationError(f"cannot load the credential_provider: {error}") from None
        if options.get("credential_provider"):
            options |= {"username": None, "password": None}
            options["credential_provider"] = _Credentials(options["credential_provider"])
        if isinstance(required := options.get("ssl_cert_reqs"), str):
            options["ssl_cert_reqs"] = required.lower().removeprefix("cert_")
        port = 26379 if self._scheme == "sentinel" else 6379
        known = [{**settings.options, **node} for node in parsed]
        return options, [(n.get("host", "localhost"), int(n.get("port", port))) for n in known]

    def _parse(self, url: str, source: str) -> dict[str, Any]:
        plain = _SCHEMES[self._scheme]
        url = f"{plain}://{url.strip().split('://', 1)[-1]}"
        options: dict[str, Any] = dict(parse_url(url))  # type: ignore[no-untyped-call]
        options.pop("connection_class", None)
        if "virtual_host" in options:
            options["db"] = int(options.pop("virtual_host").strip("/") or 0)
        if plain == "unix":
            options["unix_socket_path"] = options.pop("path", "")
        elif not re.fullmatch(r"/*\d*/*", unquote(urlsplit(url).path)):
            raise ValueError  # redis-py would use database 0 in silence
        if plain == "rediss":
            options["ssl"] = True
        if source == "singleton_lock_url":
            return options
        return {name: value for name, value in options.items() if _INHERITED.fullmatch(name)}

    def describe(self, node: Node | None = None) -> str:
        """The server, without its credentials."""
        host, port = node or self._nodes[0]
        return str(self._options.get("unix_socket_path") or f"{host}:{port}")

    def connection(self, node: Node, options: dict[str, Any] | None = None) -> Any:
        """A connection that is not yet open, and is in no pool."""
        chosen = {**self._base, **(self._options if options is None else options)}
        chosen |= {"host": node[0], "port": node[1], "decode_responses": False}
        pool = redis.Redis(**chosen).connection_pool
        return pool.connection_class(**pool.connection_kwargs)

    def locate(self) -> Node:
        if self._scheme == "sentinel":
            ask, options = self._ask_sentinel, self._sentinel_options
        elif "cluster" in self._scheme:
            ask, options = self._ask_cluster, self._options
        else:
            return self._nodes[0]
        failure: object = "no node knows it"
        for node in self._nodes:
            connection = self.connection(node, options)
            try:
                found = ask(connection, node)
            except redis.RedisError as error:
                found, failure = None, error
            finally:
                connection.disconnect()
            if found:
                self._nodes = [node, *(other for other in self._nodes if other != node)]
                return found
        raise redis.ConnectionError(f"cannot find the master: {failure}")

    def _ask_sentinel(self, connection: Any, asked: Node) -> Node | None:
        connection.send_command("SENTINEL", "get-master-addr-by-name", self._master)
        master = connection.read_response()
        return (master[0].decode(), int(master[1])) if master else None

    def _ask_cluster(self, connection: Any, asked: Node) -> Node | None:
        connection.send_command("CLUSTER", "SLOTS")
        found = None
        for first, last, *members in connection.read_response():
            nodes = [((member[0] or b"").decode() or asked[0], member[1]) for member in members]
            self._nodes = list(dict.fromkeys([*self._nodes, *nodes]))
            if first <= self._slot <= last:
                found = nodes[0]
        return found
