"""Several Redis servers that act as one: a master under Sentinel, and a Cluster."""

import contextlib

import redis

from harness.ports import HOST, release_port, reserve_port
from harness.proxy import Proxy
from harness.redis_server import RedisServer
from harness.waiting import wait_until

_SYNC_AT_ONCE = "repl-diskless-sync-delay 0\n"


class _Group:
    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    def _start(self) -> None:
        raise NotImplementedError

    def _server(self, *args: object, **options: object) -> RedisServer:
        return self._stack.enter_context(RedisServer(*args, **options))


def _wait_for_sync(replica: RedisServer) -> None:
    wait_until(
        lambda: replica.client.info("replication").get("master_link_status") == "up",
        "the replica to catch up",
    )


class SentinelGroup(_Group):
    """A ``master``, a ``replica`` and a ``sentinel``.

    The replica is fed through the proxy ``replication``: break that, and writes are lost to it.
    """

    NAME = "main"

    def __init__(self, *, password: str = "", sentinel_password: str = "") -> None:
        super().__init__()
        self._password, self._sentinel_password = password, sentinel_password

    def _start(self) -> None:
        password = self._password
        options = {
            "config": f'{_SYNC_AT_ONCE}requirepass "{password}"\nmasterauth "{password}"',
            "client_options": {"password": password or None},
        }
        self.master = self._server(**options)
        self.replication = self._stack.enter_context(Proxy(self.master.port))
        self.replica = self._server("--replicaof", HOST, self.replication.port, **options)
        _wait_for_sync(self.replica)
        lines = [f"sentinel monitor {self.NAME} {HOST} {self.master.port} 1"]
        if password:
            lines.append(f"sentinel auth-pass {self.NAME} {password}")
        if self._sentinel_password:
            lines.append(f"requirepass {self._sentinel_password}")
        self.sentinel = self._server(
            "--sentinel",
            config="\n".join(lines),
            client_options={"password": self._sentinel_password or None},
        )
        # After a pause of 2 s, a Sentinel would do nothing for 30 s. Redis 6 lacks this command.
        with contextlib.suppress(redis.ResponseError):
            self.sentinel.client.execute_command("SENTINEL", "DEBUG", "tilt-trigger", 600_000)
        credentials = f":{password}@" if password else ""
        self.url = f"sentinel://{credentials}{HOST}:{self.sentinel.port}/0"
        wait_until(self._knows_replica, "Sentinel to find the replica")

    def _knows_replica(self) -> bool:
        replicas = self.sentinel.client.sentinel_slaves(self.NAME)
        return any(replica["master-link-status"] == "ok" for replica in replicas)

    def fail_over(self) -> None:
        """Have Sentinel promote the replica, whether or not the master lives."""
        self.sentinel.client.execute_command("SENTINEL", "FAILOVER", self.NAME)
        self.sentinel.wait_for_log("+promoted-slave")


class RedisCluster(_Group):
    """Three masters, as ``nodes``, with a third of the slots each."""

    def _start(self) -> None:
        self._bus_ports: dict[RedisServer, int] = {}
        self.nodes = [self._node() for _ in range(3)]
        for index, node in enumerate(self.nodes):
            slots = (16384 * index // 3, 16384 * (index + 1) // 3 - 1)
            _cluster(node, "ADDSLOTSRANGE", *slots)
            _cluster(node, "SET-CONFIG-EPOCH", index + 1)
        for node in self.nodes[1:]:
            self._introduce(node)
        wait_until(
            lambda: all("cluster_state:ok" in _cluster(node, "INFO") for node in self.nodes),
            "the cluster to form",
        )

    def _node(self) -> RedisServer:
        bus = reserve_port()
        self._stack.callback(release_port, bus)
        node = self._server(config=f"{_SYNC_AT_ONCE}cluster-enabled yes\ncluster-port {bus}")
        self._bus_ports[node] = bus
        return node

    def _introduce(self, node: RedisServer) -> None:
        for other in self.nodes:
            if other is not node:
                _cluster(node, "MEET", HOST, other.port, self._bus_ports[other])

    def owner(self, key: str) -> RedisServer:
        """The one of ``nodes`` that serves ``key``."""
        for node in self.nodes:
            with contextlib.suppress(redis.ResponseError):
                node.client.exists(key)
                return node
        raise LookupError(f"no node serves {key}")

    def add_replica(self, master: RedisServer) -> RedisServer:
        replica, master_id = self._node(), _cluster(master, "MYID")
        self._introduce(replica)
        replica_id = _cluster(replica, "MYID")
        wait_until(lambda: master_id in _cluster(replica, "NODES"), "the replica to join")
        _cluster(replica, "REPLICATE", master_id)
        _wait_for_sync(replica)
        wait_until(
            lambda: all(replica_id in _cluster(node, "NODES") for node in self.nodes),
            "every node to know the replica",
        )
        return replica

    def promote(self, replica: RedisServer) -> None:
        _cluster(replica, "FAILOVER", "TAKEOVER")


def _cluster(node: RedisServer, *words: object):
    return node.client.execute_command("CLUSTER", *words)
