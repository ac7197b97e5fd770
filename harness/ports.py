"""Loopback ports that stay ours while a server on them is down or has yet to start."""

import random
import socket

HOST = "127.0.0.1"

# Below the range from which systems pick ports, so no outgoing connection can take one.
# The network guard allows the same range.
_CANDIDATES = range(20000, 32000)
_random = random.SystemRandom()  # a seeded run must not pick the ports of its twin
_reservations: dict[int, socket.socket] = {}


def reserve_port() -> int:
    """A free TCP port that no other harness process is given until it is released.

    The reservation is the UDP port of the same number: the kernel grants it to one process, and
    takes it back when that process dies.
    """
    for port in _random.sample(_CANDIDATES, 200):
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind((HOST, port))
            with socket.socket() as trial:
                trial.bind((HOST, port))
        except OSError:
            reservation.close()
        else:
            _reservations[port] = reservation
            return port
    raise RuntimeError(f"found no free port on {HOST}")


def release_port(port: int) -> None:
    if reservation := _reservations.pop(port, None):
        reservation.close()
