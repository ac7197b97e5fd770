"""A Redis or Valkey server that keeps nothing on disk."""

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from harness.binaries import find_binary
from harness.ports import HOST, release_port, reserve_port
from harness.process import Process


class RedisServer(Process):
    """Keeps its port through ``stop()``, ``start()`` and ``restart()``, and comes back empty.

    ``args`` are further options, such as ``"--maxmemory", "2mb"``. ``config`` is the text of a
    configuration file, which a sentinel needs. ``client_options`` are for ``.client``.
    """

    def __init__(
        self,
        *args: object,
        binary: str | None = None,
        config: str = "",
        client_options: dict[str, object] | None = None,
    ) -> None:
        names = [binary] if binary else ["redis-server", "valkey-server"]
        program = find_binary(*names)
        if program is None:
            raise FileNotFoundError(f"{' or '.join(names)} is not installed")
        self.host = HOST
        self.port = reserve_port()
        super().__init__(name=f"redis-{self.port}")
        self._config_file = self.directory / "redis.conf"
        self.configure(config)
        self.command = [program, self._config_file, *args]
        self.url = f"redis://{HOST}:{self.port}/0"
        options = {"decode_responses": True, "socket_timeout": 10, "retry": Retry(NoBackoff(), 1)}
        self.client = redis.Redis(HOST, self.port, **options | (client_options or {}))

    def configure(self, config: str) -> None:
        """Replaces ``config``, from the next start on."""
        self._config_file.write_text(f'bind {HOST}\nport {self.port}\nsave ""\n{config}\n')

    def is_ready(self) -> bool:
        try:
            return self.client.ping()
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False

    def close(self) -> None:
        self.client.close()
        super().close()
        release_port(self.port)
