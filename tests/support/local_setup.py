"""pytest-celery's containers and setup, backed by local processes instead of Docker."""

import json
from pathlib import Path
from signal import SIGQUIT
from typing import Any

from pytest_celery import CeleryTestContainer, CeleryTestSetup, CeleryTestWorker

from harness import Beat, Process, Worker, wait_until
from tests.support import TIMEOUT
from tests.support.apps import SETTINGS_VARIABLE
from tests.support.records import RECORDS_VARIABLE, HasRecords
from tests.support.warm_start import can_fork, fork_server

APP = "tests.support.worker_app:app"


class LocalContainer(CeleryTestContainer):
    def __init__(self, process: Process, url: str | None = None) -> None:
        self.process = process
        self.url = url

    @property
    def name(self) -> str:
        return self.process.name

    @property
    def celeryconfig(self) -> dict[str, Any]:
        return {"url": self.url, "host_url": self.url}

    def ready(self) -> bool:
        return self.process.is_ready()

    def logs(self) -> str:
        return self.process.logs()


class LocalWorker(CeleryTestWorker, HasRecords):
    """A pytest-celery node that also has every method of ``harness.Worker``."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.container.process, name)

    def hostname(self) -> str:
        return self.container.process.hostname

    def record_files(self) -> list[Path]:
        return [Path(self.container.process.env[RECORDS_VARIABLE])]

    def kill(self, signal: int | None = None) -> None:
        """Kill the worker and its children, or send ``signal`` to the main process."""
        if signal is None:
            self.stop()
        else:
            self.signal(signal)

    def restart(self) -> None:
        self.container.process.restart()

    def catch_up(self) -> None:
        """Waits until the main process has handled what had reached it before this call, such as a
        prefork child's report that its job has started, or a timer that was due.

        That is read in the same turn of the worker's loop as a ping at the latest, so it has been
        handled when a second ping is answered.
        """
        for _ in range(2):
            assert self.app.control.ping([self.hostname()], timeout=TIMEOUT)

    def begin_cold_shutdown(self) -> None:
        """Sends SIGQUIT, once the main process knows of the jobs that have started. Celery cancels
        only a job whose start a prefork child has reported, and waits for any other to end."""
        if "--pool=prefork" in self.command:
            self.catch_up()
        self.signal(SIGQUIT)


class Launcher:
    """Starts one test's workers and schedulers, all with its settings, and stops them."""

    def __init__(self, app: Any, settings: dict[str, Any], worker_options: dict[str, Any]) -> None:
        self.app = app
        self.settings = settings
        self.worker_options = worker_options
        self.workers: list[LocalWorker] = []
        self.processes: list[Process] = []

    def start_worker(
        self, *, settings: dict[str, Any] | None = None, wait: bool = True, **options: Any
    ) -> LocalWorker:
        options = self.worker_options | options
        options["env"] = self.environment(settings) | options.get("env", {})
        process = Worker(options.pop("app", APP), **options)
        process.env[RECORDS_VARIABLE] = str(process.directory / "records")
        self._adopt(process)
        self.workers.append(LocalWorker(LocalContainer(process), self.app))
        process.start(wait=wait)
        return self.workers[-1]

    def start_beat(self, settings: dict[str, Any]) -> Beat:
        beat = Beat(APP, env=self.environment(settings))
        self._adopt(beat)
        return beat.start()

    def _adopt(self, process: Process) -> None:
        if can_fork(process):
            process.fork_server = fork_server
        self.processes.append(process)

    def environment(self, settings: dict[str, Any] | None = None) -> dict[str, str]:
        return {SETTINGS_VARIABLE: json.dumps(self.settings | (settings or {}))}

    def close(self) -> None:
        for process in self.processes:
            process.close()


class LocalSetup(CeleryTestSetup, HasRecords):
    """The ``celery_setup`` fixture: pytest-celery's, plus ways to start more processes."""

    launcher: Launcher

    @property
    def workers(self) -> list[LocalWorker]:
        return self.launcher.workers

    @property
    def worker(self) -> LocalWorker:
        return self.workers[0]

    def start_worker(self, **options: Any) -> LocalWorker:
        """Takes ``settings`` for this worker alone, ``wait``, and ``harness.Worker``'s options."""
        return self.launcher.start_worker(**options)

    def start_beat(self, schedule: dict[str, Any], **settings: Any) -> Beat:
        return self.launcher.start_beat({"beat_schedule": schedule, **settings})

    def configure(self, **settings: Any) -> None:
        """Change settings for the caller, before its first call, and for later workers."""
        self.launcher.settings.update(settings)
        self.app.conf.update(settings)

    def logs(self) -> str:
        """The logs of every worker and scheduler."""
        return "".join(process.logs() for process in self.launcher.processes)

    def record_files(self) -> list[Path]:
        return [path for worker in self.workers for path in worker.record_files()]

    def wait_for_log(self, text: str, *, count: int = 1, timeout: float = TIMEOUT) -> None:
        wait_until(
            lambda: self.logs().count(text) >= count,
            f"{text!r} to be logged {count} time(s)",
            timeout=timeout,
        )

    def queued(self, queue: str = "celery") -> list[dict[str, Any]]:
        """The messages in a queue of the Redis broker, oldest first."""
        messages = self.broker.container.process.client.lrange(queue, 0, -1)
        return [json.loads(message) for message in reversed(messages)]
