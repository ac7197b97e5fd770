"""The guard itself. Python runs this file as it starts, if the folder is on ``PYTHONPATH``.

It imports only built-in modules, because gevent and eventlet must patch the others first.
"""

import _socket
import errno
import os
import sys

_HOST = "127.0.0.1"
_LOCAL_NAMES = {None, "", _HOST, "::1", "localhost", _socket.gethostname()}
#: The ports that ``harness/ports.py`` picks from.
_HARNESS_PORTS = range(20000, 32000)
_TEMPORARY = os.environ.get("TMPDIR", "/tmp")


def _is_reserved(port):
    """A harness process reserves a TCP port by binding the UDP port of the same number."""
    probe = _socket.socket(type=_socket.SOCK_DGRAM)
    try:
        probe.bind((_HOST, port))
    except OSError:
        return True
    finally:
        probe.close()
    return False


def _refuse(address):
    with open(os.environ["HARNESS_REFUSED_CONNECTIONS"], "a") as log:  # noqa: PTH123
        log.write(f"process {os.getpid()} tried to reach {address!r}\n")
    raise ConnectionRefusedError(errno.ECONNREFUSED, f"the harness did not set up {address!r}")


def _check_connection(address):
    if not isinstance(address, tuple):
        if not os.fsdecode(address).startswith(_TEMPORARY):
            _refuse(address)
    elif address[0] not in _LOCAL_NAMES or address[1] not in _HARNESS_PORTS:
        _refuse(address)
    elif not _is_reserved(address[1]):  # A server that has been closed, which is no mistake.
        raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))


def _audit(event, arguments):
    if event == "socket.connect":
        _check_connection(arguments[1])
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        name = arguments[0] and os.fsdecode(arguments[0])
        if name not in _LOCAL_NAMES:  # The look-up would go to a name server.
            _refuse(name)


if "HARNESS_REFUSED_CONNECTIONS" in os.environ:
    sys.addaudithook(_audit)
