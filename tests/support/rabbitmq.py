"""One RabbitMQ for a whole run, however many processes pytest-xdist spreads it over."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness import RabbitMQ
from tests.support import need


@contextlib.contextmanager
def _locked(path: Path, mode: int) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, mode)
        yield


class SharedRabbitMQ:
    """The first process that needs the server starts it, and stops it once nobody uses it."""

    def __init__(self, directory: Path) -> None:
        self._port = directory / "rabbitmq-port"
        self._starting = directory / "rabbitmq-starting"
        self._in_use = directory / "rabbitmq-in-use"
        self._own: RabbitMQ | None = None

    @contextlib.contextmanager
    def use(self) -> Iterator[int]:
        """Gives the server's port."""
        with _locked(self._in_use, fcntl.LOCK_SH):
            with _locked(self._starting, fcntl.LOCK_EX):
                if not self._port.exists():
                    self._own = RabbitMQ()
                    self._own.start()
                    self._port.write_text(str(self._own.port))
            yield int(self._port.read_text())

    def close(self) -> None:
        if self._own:
            with _locked(self._in_use, fcntl.LOCK_EX):
                self._port.unlink(missing_ok=True)
                self._own.close()


@pytest.fixture(scope="session")
def shared_rabbitmq(tmp_path_factory) -> Iterator[SharedRabbitMQ]:
    need("rabbitmq-server")
    directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        directory = directory.parent
    with contextlib.closing(SharedRabbitMQ(directory)) as shared:
        yield shared
