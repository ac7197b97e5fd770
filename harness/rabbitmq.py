"""A RabbitMQ node that shares nothing with one that the machine may already run."""

import os
import secrets
import subprocess
from pathlib import Path
from typing import NamedTuple

from harness.binaries import find_binary
from harness.ports import HOST, release_port, reserve_port
from harness.process import Process

# What Debian puts on PATH is a wrapper, which changes to another user and another directory.
_UNWRAPPED = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")


class RabbitControl(NamedTuple):
    """Does what ``rabbitmqctl`` does, without the second that it takes to start an Erlang."""

    port: int
    node_port: int
    cookie: str

    def evaluate(self, expression: str) -> str:
        """Has the node evaluate an Erlang expression, and returns the value as Erlang prints it."""
        program = find_binary("erl_call") or "erl_call"
        node = ["-address", f"{HOST}:{self.node_port}", "-c", self.cookie, "-R"]
        reply = subprocess.run(
            [program, *node, "-e"],
            input=f"{expression}.\n",
            capture_output=True,
            text=True,
            timeout=60,
            check=False,
        )
        if not reply.stdout.startswith("{ok, "):
            raise RuntimeError(f"RabbitMQ failed at {expression}: {reply.stdout}{reply.stderr}")
        return reply.stdout.strip().removeprefix("{ok, ").removesuffix("}")

    def add_vhost(self, name: str) -> None:
        self.evaluate(
            f'ok = rabbit_vhost:add(<<"{name}">>, <<"harness">>), '
            f'ok = rabbit_auth_backend_internal:set_permissions(<<"guest">>, <<"{name}">>, '
            '<<".*">>, <<".*">>, <<".*">>, <<"harness">>)'
        )

    def delete_vhost(self, name: str) -> None:
        self.evaluate(f'ok = rabbit_vhost:delete(<<"{name}">>, <<"harness">>)')

    def counts(self, vhost: str, queue: str) -> tuple[int, int]:
        """A queue's ready and unacknowledged messages at this moment. Zeros if there is none."""
        # What a quorum queue reports of itself is up to 5 s old, so its state is read instead.
        counts = self.evaluate(f"""
            case rabbit_amqqueue:lookup(rabbit_misc:r(<<"{vhost}">>, queue, <<"{queue}">>)) of
                {{error, not_found}} -> {{0, 0}};
                {{ok, Q}} -> case amqqueue:get_type(Q) of
                    rabbit_quorum_queue ->
                        {{ok, {{_, State}}, _}} =
                            ra:local_query(amqqueue:get_pid(Q), fun rabbit_fifo:overview/1),
                        {{maps:get(num_ready_messages, State), maps:get(num_checked_out, State)}};
                    _ ->
                        [{{_, Ready}}, {{_, Held}}] =
                            rabbit_amqqueue:info(Q, [messages_ready, messages_unacknowledged]),
                        {{Ready, Held}}
                end
            end""")
        ready, unacknowledged = map(int, counts.strip("{}").split(","))
        return ready, unacknowledged


class RabbitMQ(Process):
    """Runs ``program``, or the one that ``TEST_RABBITMQ_SERVER`` names, or the installed one."""

    def __init__(self, program: str | None = None) -> None:
        installed = _UNWRAPPED if _UNWRAPPED.exists() else find_binary("rabbitmq-server")
        program = program or os.environ.get("TEST_RABBITMQ_SERVER") or installed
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
        self.control = RabbitControl(self.port, node_port, secrets.token_hex(16))
        (home / ".erlang.cookie").touch(0o600)
        (home / ".erlang.cookie").write_text(self.control.cookie)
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

    def wait_ready(self, timeout: float = 180):
        """Its start takes so much CPU that a busy machine can need over a minute for it."""
        return super().wait_ready(timeout)

    def close(self) -> None:
        super().close()
        self._mapper.close()
        for port in self._ports:
            release_port(port)
