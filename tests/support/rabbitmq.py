"""One RabbitMQ for a whole run, however many processes pytest-xdist spreads it over."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness.rabbitmq import RabbitControl, RabbitMQ
from tests.support import need


@contextlib.contextmanager
def _locked(path: Path, mode: int) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, mode)
        yield


class SharedRabbitMQ:
    """The first process that needs the server starts it, and stops it once nobody uses it."""

    def __init__(self, directory: Path) -> None:
        self._address = directory / "rabbitmq-address"
        self._starting = directory / "rabbitmq-starting"
        self._in_use = directory / "rabbitmq-in-use"
        self._own: RabbitMQ | None = None

    @contextlib.contextmanager
    def use(self) -> Iterator[int]:
        """Gives the server's port."""
        with self.control() as control:
            yield control.port

    @contextlib.contextmanager
    def control(self) -> Iterator[RabbitControl]:
        with _locked(self._in_use, fcntl.LOCK_SH):
            with _locked(self._starting, fcntl.LOCK_EX):
                if not self._address.exists():
                    self._own = RabbitMQ()
                    self._own.start()
                    self._address.write_text(json.dumps(self._own.control))
            yield RabbitControl(*json.loads(self._address.read_text()))

    def close(self) -> None:
        if self._own:
            with _locked(self._in_use, fcntl.LOCK_EX):
                self._address.unlink(missing_ok=True)
                self._own.close()


@pytest.fixture(scope="session")
def shared_rabbitmq(tmp_path_factory) -> Iterator[SharedRabbitMQ]:
    need("rabbitmq-server")
    directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        directory = directory.parent
    with contextlib.closing(SharedRabbitMQ(directory)) as shared:
        yield shared
