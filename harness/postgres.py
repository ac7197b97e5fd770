"""A PostgreSQL server that shares nothing with one that the machine may already run."""

import os
import pwd
import signal
import subprocess
from pathlib import Path

from harness.binaries import find_binary
from harness.ports import HOST, release_port, reserve_port
from harness.process import Process


def find_postgres() -> str | None:
    """The server's program. Debian keeps it off PATH, in a directory for each version."""
    debians = sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"))
    return find_binary("postgres", *map(str, reversed(debians)))


class Postgres(Process):
    """Has the database ``postgres``, which the user ``postgres`` opens without a password."""

    def __init__(self) -> None:
        program = find_postgres()
        if program is None:
            raise FileNotFoundError("postgres is not installed")
        self.host = HOST
        self.port = reserve_port()
        super().__init__(name="postgres", ready_line="ready to accept connections")
        as_owner, data = self._give_up_root(), self.directory / "data"
        initdb = Path(program).resolve().with_name("initdb")
        options = ["--username=postgres", "--auth=trust", "--no-locale", "-EUTF8", "--no-sync"]
        subprocess.run(
            [*as_owner, initdb, *options, data],
            cwd=self.directory,
            stdout=subprocess.DEVNULL,
            check=True,
        )
        self.command = [
            *(*as_owner, program, "-D", data, "-h", HOST, "-p", self.port),
            "--unix_socket_directories=",
            "--dynamic_shared_memory_type=mmap",  # in the data directory, which is cleaned up
            "--fsync=off",
        ]

    def _give_up_root(self) -> list[str]:
        """PostgreSQL refuses to run as root. Returns the words to put before its commands."""
        if os.geteuid() != 0:
            return []
        nobody = pwd.getpwnam("nobody")
        os.chown(self.directory, nobody.pw_uid, nobody.pw_gid)
        self.directory.parent.chmod(0o711)  # our scratch directory, which it has to pass through
        return ["setpriv", f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"]

    def close(self) -> None:
        if self.alive:  # Its children leave our process group, so it has to end them itself.
            self.signal(signal.SIGQUIT)
            self.wait()
        super().close()
        release_port(self.port)
