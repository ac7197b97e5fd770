"""A RabbitMQ node that shares nothing with one that the machine may already run."""

from pathlib import Path

from harness.binaries import find_binary
from harness.ports import HOST, release_port, reserve_port
from harness.process import Process

# What Debian puts on PATH is a wrapper, which changes to another user and another directory.
_UNWRAPPED = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")


class RabbitMQ(Process):
    def __init__(self) -> None:
        program = _UNWRAPPED if _UNWRAPPED.exists() else find_binary("rabbitmq-server")
        if program is None:
            raise FileNotFoundError("rabbitmq-server is not installed")
        self._ports = self.port, node_port, mapper_port = [reserve_port() for _ in range(3)]
        self.url = f"amqp://guest:guest@{HOST}:{self.port}//"
        super().__init__([program], name="rabbitmq", ready_line="Server startup complete")
        # Erlang would start its port mapper as a daemon, which outlives us.
        self._mapper = Process(
            [find_binary("epmd") or "epmd", "-address", HOST, "-port", mapper_port], name="epmd"
        )
        home = self.directory
        (home / "rabbitmq.conf").write_text(f"listeners.tcp.1 = {HOST}:{self.port}\n")
        (home / "plugins").write_text("[].\n")
        loopback = HOST.replace(".", ",")
        self.env = {
            "HOME": str(home),
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(mapper_port),
            "RABBITMQ_NODENAME": f"rabbit{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(node_port),
            "RABBITMQ_CONF_ENV_FILE": str(home / "none"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(home / "none.config"),
            "RABBITMQ_CONFIG_FILE": str(home / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(home / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(home / "data"),
            "RABBITMQ_LOG_BASE": str(home),
            "RABBITMQ_LOGS": "-",
            # With input allowed, the script execs Erlang, which so stays in our process group.
            "RABBITMQ_ALLOW_INPUT": "true",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                "-noinput +S 2 +sbwt none +sbwtdcpu none +sbwtdio none "
                f"-kernel inet_dist_use_interface {{{loopback}}}"
            ),
        }

    def start(self, *, wait: bool = True):
        if not self._mapper.alive:
            self._mapper.start()
        return super().start(wait=wait)

    def close(self) -> None:
        super().close()
        self._mapper.close()
        for port in self._ports:
            release_port(port)
