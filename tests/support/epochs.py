"""Makes a new Redis look like one that the library has used for years."""

from redis import Redis


def write_old_epoch(client: Redis, prefix: str = "singleton") -> None:
    """The epoch as ``epoch.lua`` stores it: begun long ago, on this server, with nothing lost.

    It says ``sweep``, as a new epoch does until a client has read the server's eviction policy.
    """
    run_id = client.info("server")["run_id"]
    client.hset(f"{{{prefix}}}:1:epoch", "id", f"1000 fresh sweep {run_id}")
