"""Reads the locks' URL and options, finds the one server that has the keys, and connects to it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

import redis
from kombu.utils.imports import symbol_by_name
from redis.backoff import NoBackoff
from redis.connection import URL_QUERY_ARGUMENT_PARSERS, parse_url
from redis.crc import key_slot
from redis.retry import Retry

from ..config import values
from ..config.settings import Settings
from ..errors import ConfigurationError

Node = tuple[str, int]

#: For each scheme that is accepted, the one under which redis-py parses the rest of the URL.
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
#: The options that the locks take from a broker's or a backend's URL: where the server is, and how
#: to log in. Its other options, such as timeouts, were chosen for Celery's own client.
_INHERITED = re.compile(r"ssl.*|host|port|db|username|password|credential_provider|unix_.*")
#: The options for which the URL and ``singleton_lock_options`` must not have different values.
_MUST_AGREE = ("host", "port", "db", "username", "password", "ssl")
#: The options that are booleans. As text they are read here, and not left to redis-py.
_FLAGS = {
    "ssl", "ssl_check_hostname", "ssl_validate_ocsp", "ssl_validate_ocsp_stapled",
    "socket_keepalive", "retry_on_timeout", "single_connection_client",
}  # fmt: skip
#: The fields of a URL's query whose values can rightly have an "@".
_FREE_TEXT = re.compile(r"password|username|master_name|(client|lib)_\w+|ssl_\w+")


class _Credentials(redis.CredentialProvider):
    """Wraps the user's credential provider, so that its failure counts as an outage of Redis.

    Only the type of its error is kept, because the text could have a secret in it.
    """

    def __init__(self, provider: redis.CredentialProvider) -> None:
        self._provider = provider

    def get_credentials(self) -> tuple[str] | tuple[str, str]:
        try:
            return self._provider.get_credentials()
        except Exception as error:
            raise redis.ConnectionError(f"credential_provider: {type(error).__name__}") from None


def _typed(options: object, source: str) -> dict[str, Any]:
    """Converts redis-py options that were given as text, as in a URL or the environment, to their
    types. Left as it is, ``"false"`` would count as true. ``source`` names them in an error."""
    if not isinstance(options, Mapping):
        raise ConfigurationError(f"{source} must be a dict of redis-py's options")
    typed = dict(options)
    for name, value in options.items():
        if not isinstance(value, str):
            continue
        if name in _FLAGS:
            typed[name] = values.flag(f"{name} in {source}", value)
        elif read := URL_QUERY_ARGUMENT_PARSERS.get(name):
            try:
                typed[name] = read(value)  # type: ignore[operator]
            except ValueError as error:
                raise ConfigurationError(f"{name} in {source}: {error}") from None
    return typed


def _cuts_password(url: SplitResult) -> bool:
    """Whether a ``#`` or a ``?`` in the password has ended the URL's first part too soon. The rest
    of the password, and the real host after its ``@``, are then in the fragment or the query."""
    fields = [field.partition("=") for field in url.query.split("&")]
    if any("@" in name + value and not _FREE_TEXT.fullmatch(name) for name, _, value in fields):
        return True
    return "@" in url.fragment or bool(url.fragment and fields[-1][0] == "password")


def _refuse_contradictions(settings: Settings, in_url: Mapping[str, Any]) -> None:
    """Raises if ``singleton_lock_options`` names another server, database or user than the URL.
    The URL wins, so such an option would otherwise be ignored in silence."""
    for name, value in _typed(settings.own_options, "singleton_lock_options").items():
        is_given = name in _MUST_AGREE and name in in_url and value not in (None, "")
        if is_given and str(value) != str(in_url[name]):
            raise ConfigurationError(
                f"{settings.source} and singleton_lock_options differ in {name}: remove it from "
                "the options, and give singleton_lock_url the one that the locks are to use"
            )


class Address:
    """Where the locks are: on one server, on the master that Sentinel names, or on the Cluster
    node that has the prefix's hash slot. Making one checks the settings, but does not connect."""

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
        for_sentinel = self._options.pop("sentinel_kwargs", None) or {}
        self._sentinel_options = _typed(for_sentinel, "sentinel_kwargs")
        #: Whether the master can change while the old one still answers, as under Sentinel.
        self.moves = self._scheme == "sentinel"
        if self.moves and not self._master:
            raise ConfigurationError(
                f"{settings.source} names Sentinel, which needs a master_name: put it in "
                "singleton_lock_options, or in the transport options that go with that URL"
            )
        try:
            self.max_connections = int(self._options.pop("max_connections", None) or 10)
            # These two open no socket. They make redis-py refuse a wrong option now, not later.
            self.connection(self._nodes[0])
            self.connection(self._nodes[0], self._sentinel_options)
        except (TypeError, ValueError, redis.RedisError) as error:
            raise ConfigurationError(
                f"an option in {settings.source} or singleton_lock_options is wrong: {error}"
            ) from None

    def _read(self, settings: Settings) -> tuple[dict[str, Any], list[Node]]:
        """Returns the options for redis-py, and the nodes that the URL lists."""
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
        except ConfigurationError:
            raise
        except ValueError:  # The parser's message can quote a password, so it is not passed on.
            raise ConfigurationError(
                f"{settings.source} is not a valid Redis URL. Check its port and database number, "
                "and percent-encode special characters in its password."
            ) from None
        _refuse_contradictions(settings, parsed[0])
        options = {**_typed(settings.options, "singleton_lock_options"), **parsed[0]}
        has_tls_query = any(name.startswith("ssl_") for name in parsed[0])
        if has_tls_query and "ssl" not in options and settings.source == "singleton_lock_url":
            raise ConfigurationError(
                "singleton_lock_url has options for TLS, and would not use TLS: "
                "start it with rediss://, or add ssl=true"
            )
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
        """The options in one URL. ``source`` is the name of the setting that it comes from."""
        plain = _SCHEMES[self._scheme]
        url = f"{plain}://{url.strip().split('://', 1)[-1]}"
        if _cuts_password(parts := urlsplit(url)):
            raise ValueError
        options: dict[str, Any] = dict(parse_url(url))  # type: ignore[no-untyped-call]
        flags = {name: value for name, value in parse_qsl(parts.query) if name in _FLAGS}
        options |= _typed(flags, source)
        options.pop("connection_class", None)
        if "virtual_host" in options:
            options["db"] = int(options.pop("virtual_host").strip("/") or 0)
        if plain == "unix":
            options["unix_socket_path"] = options.pop("path", "")
        elif not re.fullmatch(r"/*\d*/*", unquote(parts.path)):
            raise ValueError  # The path is no number, and redis-py would silently use database 0.
        if source == "singleton_lock_url" and plain == "rediss" and options.get("ssl") is False:
            raise ConfigurationError(f"{source} has both rediss:// and ssl=false: remove one")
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
        """The server that has the keys now. Under Sentinel or Cluster it asks each known node in
        turn, and the one that answers is asked first the next time."""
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
        """The master of the prefix's hash slot, if the node knows one. It also adds the nodes in
        the reply to the known ones, so that they can be asked if the URL's nodes go away."""
        connection.send_command("CLUSTER", "SLOTS")
        found = None
        for first, last, *members in connection.read_response():
            nodes = [((member[0] or b"").decode() or asked[0], member[1]) for member in members]
            self._nodes = list(dict.fromkeys([*self._nodes, *nodes]))
            if first <= self._slot <= last:
                found = nodes[0]
        return found
