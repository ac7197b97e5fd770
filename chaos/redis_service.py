"""A Redis as a set-up has it: plain, behind TLS with an ACL, or a pair of servers under Sentinel.

The two sides of a run share its servers, each in a database of its own. So a fault of a server
strikes both at the same moment.
"""

import contextlib
import functools
import json
import ssl
import subprocess
import time
from collections.abc import Collection, Iterator
from typing import Any

import redis
from kombu import Connection

from chaos.links import Link, SentinelProxy
from chaos.scenario import CONTROL, LIBRARY
from chaos.wire import Pops, Tap, TappedProxy
from harness import Proxy, RedisServer, find_binary, reaper, wait_until
from harness.ports import HOST

DATABASES = {LIBRARY: 1, CONTROL: 2}
_MASTER_NAME = "main"
#: The app's user under an ACL. It has what hosted services grant: no administration.
_USER, _PASSWORD, _RIGHTS = "app", "secret", "~* &* +@all -@dangerous +info"
_CLIENT = {"decode_responses": True, "socket_timeout": 30}


class RedisService:
    """As a broker it keeps on disk what it has accepted, and loses nothing when it is killed."""

    def __init__(self, kind: str, *, is_broker: bool, prefix: str = "") -> None:
        self.kind, self.is_broker, self.prefix = kind, is_broker, prefix
        # Only the process is ever killed, so what it has written needs no fsync.
        self._config = "appendonly yes\nappendfsync no\n" if is_broker else ""
        self._config += "repl-diskless-sync-delay 0\nreplica-ignore-maxmemory yes\n"
        if kind == "tls":
            self._config += f"user {_USER} on >{_PASSWORD} {_RIGHTS}\n"
        self.master = RedisServer(config=self._config)
        self.processes = {"master": self.master}
        if kind == "sentinel":
            self._replica = RedisServer(config=self._config)
            # Sentinel fails over only when it is told to, however long a server is away.
            config = f"sentinel monitor {_MASTER_NAME} {HOST} {self.master.port} 1\n"
            config += f"sentinel down-after-milliseconds {_MASTER_NAME} 600000"
            self._sentinel = RedisServer("--sentinel", config=config)
            self.processes |= {"replica": self._replica, "sentinel": self._sentinel}

    def start(self) -> None:
        self.master.start()
        if self.kind == "tls":
            _certificate()  # Now, or the threads that start the two sides would each make one.
        if self.kind == "sentinel":
            self._start_replica()
            self._sentinel.start()

    # For clients

    def link(self, node: str, pops: Pops | None = None) -> Link:
        """With ``pops``, the link notes there the messages that are on their way to the node."""
        tls = _certificate()[1] if self.kind == "tls" else None
        proxies = []
        for server in [self.master, self._replica] if self.kind == "sentinel" else [self.master]:
            if pops is not None:
                tap, unblock = functools.partial(Tap, pops, node), _unblocker(server)
                proxies.append(TappedProxy(server.port, tap, unblock, tls=tls))
            else:
                proxies.append(Proxy(server.port, tls=tls))
        if self.kind == "sentinel":
            ports = {proxy.target_port: proxy.port for proxy in proxies}
            proxies.insert(0, SentinelProxy(self._sentinel.port, ports))
        return Link(proxies)

    def broker_settings(self, side: str, link: Link) -> dict[str, Any]:
        options = self._options() | ({"global_keyprefix": self.prefix} if self.prefix else {})
        settings = {"broker_url": self._url(side, link), "broker_transport_options": options}
        return settings | ({"broker_use_ssl": self._tls_options()} if self.kind == "tls" else {})

    def lock_settings(self, side: str, link: Link) -> dict[str, Any]:
        options = self._tls_options() if self.kind == "tls" else self._options()
        return {"singleton_lock_url": self._url(side, link), "singleton_lock_options": options}

    def _url(self, side: str, link: Link) -> str:
        start = {"sentinel": "sentinel://", "tls": f"rediss://{_USER}:{_PASSWORD}@"}
        return f"{start.get(self.kind, 'redis://')}{HOST}:{link.port}/{DATABASES[side]}"

    def _options(self) -> dict[str, Any]:
        return {"master_name": _MASTER_NAME} if self.kind == "sentinel" else {}

    def _tls_options(self) -> dict[str, Any]:
        return {"ssl_cert_reqs": "required", "ssl_ca_certs": _certificate()[0]}

    # The server's own view

    def client(self, side: str) -> redis.Redis:
        return redis.Redis(HOST, self.master.port, DATABASES[side], **_CLIENT)

    def undelivered(self, side: str) -> int:
        """Messages in the queue, or with a worker that has yet to acknowledge them."""
        with self.client(side) as client:
            pipe = client.pipeline().llen(f"{self.prefix}celery").hlen(f"{self.prefix}unacked")
            return sum(pipe.execute())

    def free_the_stranded(
        self, side: str, tasks: Collection[str] | None
    ) -> Iterator[dict[str, Any]]:
        """Does now what the visibility timeout would do in the end, and yields for what.

        With ``tasks``, it frees only their messages.
        """
        url = f"redis://{HOST}:{self.master.port}/{DATABASES[side]}"
        options = {"global_keyprefix": self.prefix}
        with self.client(side) as client, Connection(url, transport_options=options) as connection:
            for tag, clock in client.zrange(f"{self.prefix}unacked_index", 0, -1, withscores=True):
                entry = client.hget(f"{self.prefix}unacked", tag)
                headers = entry and json.loads(entry)[0]["headers"]
                if headers and (tasks is None or headers["task"] in tasks):
                    since = clock - time.time() + time.monotonic()
                    yield {"id": headers["id"], "task": headers["task"], "since": since}
                    connection.default_channel.qos.restore_by_tag(tag)

    def dead_letters(self, side: str) -> list[dict[str, Any]]:
        return []

    # Faults

    def restart(self, seconds_down: float) -> None:
        self.master.stop()
        time.sleep(seconds_down)
        self._start(self.master)

    def restart_from_snapshot(self, age: float) -> None:
        self.master.client.save()
        time.sleep(age)
        self.master.stop()
        self._start(self.master, keep_snapshot=True)

    @contextlib.contextmanager
    def full(self) -> Iterator[None]:
        self.master.client.config_set("maxmemory", 1)
        yield
        self.master.client.config_set("maxmemory", 0)

    def fail_over(self, lag: float) -> None:
        """Kills the master, and has Sentinel promote the replica.

        A broker's replica has every write. Any other lacks those of the last ``lag`` seconds.
        """
        old, new, sentinel = self.master, self._replica, self._sentinel.client
        wait_until(self._can_fail_over, "Sentinel to see the replica", timeout=90, interval=0.2)
        if self.is_broker:
            old.client.client_pause(600_000, all=False)
            written = old.client.info("replication")["master_repl_offset"]
            wait_until(lambda: new.client.info("replication")["master_repl_offset"] >= written)
        else:
            new.client.config_set("masterauth", "wrong")  # It cannot connect again.
            new.client.client_kill_filter(_type="master")
            time.sleep(lag)
        old.stop()
        new.client.config_set("masterauth", "")
        sentinel.execute_command("SENTINEL", "FAILOVER", _MASTER_NAME)
        wait_until(
            lambda: int(sentinel.sentinel_master(_MASTER_NAME)["port"]) == new.port,
            "Sentinel to promote the replica",
            timeout=120,
            interval=0.2,
        )
        self.master, self._replica = new, old
        self._start_replica()

    def _can_fail_over(self) -> bool:
        seen = self._sentinel.client.sentinel_slaves(_MASTER_NAME)
        is_known = any(each["flags"] == "slave" and each["info-refresh"] < 15_000 for each in seen)
        has_all = self._replica.client.info("replication")["master_link_status"] == "up"
        is_on_disk = not self._replica.client.info("persistence")["aof_rewrite_in_progress"]
        return is_known and has_all and is_on_disk

    def _start_replica(self) -> None:
        self._start(self._replica, f"replicaof {HOST} {self.master.port}")
        wait_until(
            lambda: self._replica.client.info("replication")["master_link_status"] == "up",
            "the replica to catch up",
            timeout=90,
            interval=0.1,
        )

    def _start(self, server: RedisServer, config: str = "", *, keep_snapshot: bool = False) -> None:
        """Sentinel writes a server's role to its configuration, and a replica saves a snapshot."""
        server.configure(self._config + config)
        if not keep_snapshot:
            (server.directory / "dump.rdb").unlink(missing_ok=True)
        server.start()


def _unblocker(server: RedisServer):
    def unblock(address: str) -> None:
        with contextlib.suppress(redis.RedisError):  # A server that has gone pops nothing.
            for client in server.client.client_list("normal"):
                if client["addr"] == address:
                    server.client.client_unblock(int(client["id"]))

    return unblock


@functools.cache
def _certificate() -> tuple[str, ssl.SSLContext]:
    """The file that clients trust, and what a proxy serves it with."""
    directory = reaper.scratch_directory("tls")
    key, certificate = directory / "key.pem", directory / "certificate.pem"
    request = "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    names = f"-subj /CN=chaos -addext subjectAltName=IP:{HOST}"
    command = [find_binary("openssl") or "openssl", *request.split(), *names.split()]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return str(certificate), context
