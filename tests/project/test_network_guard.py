"""No test, and no process that it starts, reaches an address that the harness did not set up."""

import socket
import sys

import pytest

from harness import Process, network_guard
from harness.ports import HOST


@pytest.fixture
def stranger():
    """A server that the harness knows nothing of, as a developer's own Redis would be."""
    with socket.create_server((HOST, 0)) as server:
        server.setblocking(False)
        yield server.getsockname()
        with pytest.raises(BlockingIOError):
            server.accept()


def test_this_process_is_refused(stranger):
    with pytest.raises(ConnectionRefusedError, match="did not set up"):
        socket.create_connection(stranger)

    assert len(network_guard.take_refusals()) == 1


@pytest.mark.parametrize("first", ["pass", "import gevent.monkey; gevent.monkey.patch_all()"])
def test_a_process_with_a_path_of_its_own_is_refused(stranger, first, tmp_path):
    code = f"{first}; import socket; socket.create_connection({stranger})"
    process = Process(
        [sys.executable, "-c", code], name="caller", env={"PYTHONPATH": str(tmp_path)}
    )

    assert process.start(wait=False).wait() == 1
    (refusal,) = network_guard.take_refusals()
    assert str(stranger[1]) in refusal
    process.close()
