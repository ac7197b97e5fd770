"""Callers and workers of both versions on one Redis, and proof of which code each one runs."""

import contextlib
import itertools
import sys
from typing import NamedTuple
from xmlrpc.client import ServerProxy

from harness import VERSIONS, Process, package_of, release_port, reserve_port, running_on
from harness.ports import HOST
from tests.support import journal

_numbers = itertools.count(1)


class Call(NamedTuple):
    #: What a body returns if it runs with this call's arguments.
    name: str
    #: "sent", "joined" or "refused".
    answer: str
    id: str
    caller: "Caller"

    def outcome(self):
        return self.caller.remote.outcome(self.name)


class Caller(Process):
    """The test's end of ``caller.py``. ``on`` is a queue: a version's name, or None for any."""

    def __init__(self, version, env):
        self.version, self._port = version, reserve_port()
        super().__init__(
            [sys.executable, "-m", "tests.upgrade.caller", self._port],
            name=f"{version}-caller",
            ready_line="Taking commands.",
            **running_on(version, env),
        )
        self.remote = ServerProxy(f"http://{HOST}:{self._port}", allow_none=True)

    def call(self, task, key, on=None, *, options=None, **plan):
        plan = _named(plan)
        options = {"queue": on, **(options or {})} if on else options or {}
        return Call(plan["call"], *self.remote.call(task, key, plan, options), self)

    def chain(self, task, key, on=None, tail_on=None, **plan):
        plan = _named(plan)
        options = ({"queue": queue} if queue else {} for queue in (on, tail_on))
        return Call(plan["call"], *self.remote.chain(task, key, plan, *options), self)

    def hold(self, key, **plan):
        plan = _named(plan)
        self.remote.hold(key, plan)
        return plan["call"]

    def close(self):
        super().close()
        release_port(self._port)


def _named(plan):
    return {"call": f"call {next(_numbers)}", **plan}


class Fleet:
    """A caller of each version, and the workers that a test starts."""

    def __init__(self, launcher):
        self._launcher = launcher
        #: The version that each worker was started on, by its host name.
        self._versions = {}
        #: The latest worker of each version.
        self.workers = {}
        self.callers = {version: Caller(version, launcher.environment()) for version in VERSIONS}
        for caller in self.callers.values():
            launcher.processes.append(caller)
            caller.start(wait=False)

    def start_worker(self, version, **options):
        """It takes from the default queue, and from one named after its version."""
        worker = self._launcher.start_worker(
            args=["-Q", f"celery,{version}"], wait=False, **running_on(version), **options
        )
        self._versions[worker.hostname()], self.workers[version] = version, worker
        return worker

    def wait_ready(self):
        for process in self._launcher.processes:
            process.wait_ready()

    @contextlib.contextmanager
    def paused(self, version):
        """Meanwhile, what is sent to that version's worker stays queued."""
        self.workers[version].freeze()
        try:
            yield
        finally:
            self.workers[version].thaw()

    def version_of(self, run):
        return self._versions[run.details["worker"]]

    def check_code(self):
        """Each caller, and each body on a worker, had loaded the version that it was meant to."""
        assert package_of("released") != package_of("current")
        for version, caller in self.callers.items():
            assert caller.remote.loaded_from() == str(package_of(version))
        runs = [run for run in journal.runs() if run.details["worker"]]
        assert {(self.version_of(run), run.details["code"]) for run in runs} == {
            (version, str(package_of(version))) for version in VERSIONS
        }
