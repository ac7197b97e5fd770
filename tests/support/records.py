"""The library's log records, so that a test can ask what happened whatever the wording.

A record has ``action``, ``levelname`` and ``message``, and any other field that it was given, such
as ``task_id``. Workers write theirs to a file. For the test's own process, use ``logged``.
"""

import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from harness import wait_until
from tests.support import TIMEOUT

LOGGER = "celery_singleton_lock"
RECORDS_VARIABLE = "TEST_LOG_RECORDS"

_STANDARD_FIELDS = vars(logging.makeLogRecord({})).keys() - {"levelname", "levelno", "process"}


def keep_records() -> None:
    """In a worker: copies each record that passes the log level to the file for them."""
    path = Path(os.environ[RECORDS_VARIABLE])

    def keep(record: logging.LogRecord) -> bool:
        # One unbuffered write in append mode: lines from different processes never interleave.
        with path.open("ab", buffering=0) as file:
            file.write(json.dumps(_fields(record), default=repr).encode() + b"\n")
        return True

    # A handler would change where records go while Celery has not set up logging.
    logging.getLogger(LOGGER).addFilter(keep)


def logged(caplog: Any, action: str | None = None, **fields: Any) -> list[SimpleNamespace]:
    """The records of the test's own process that have this action and these fields."""
    records = (_fields(record) for record in caplog.records if record.name == LOGGER)
    return _matching(records, action, fields)


class HasRecords:
    """For a worker, or for all of a test's workers."""

    def record_files(self) -> list[Path]:
        raise NotImplementedError

    def records(self, action: str | None = None, **fields: Any) -> list[SimpleNamespace]:
        """The records so far that have this action and these fields, worker by worker."""
        texts = (path.read_text() for path in self.record_files() if path.exists())
        complete_lines = (line for text in texts for line in text.split("\n")[:-1])
        return _matching(map(json.loads, complete_lines), action, fields)

    def wait_for_record(
        self, action: str, *, count: int = 1, timeout: float = TIMEOUT, **fields: Any
    ) -> list[SimpleNamespace]:
        """Waits until there are at least ``count`` such records, and returns them all."""
        wait_until(
            lambda: len(self.records(action, **fields)) >= count,
            f"{count} record(s) of {action!r} with {fields}",
            timeout=timeout,
        )
        return self.records(action, **fields)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    given = {name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS}
    return given | {"message": record.getMessage()}


def _matching(
    records: Iterable[dict[str, Any]], action: str | None, fields: dict[str, Any]
) -> list[SimpleNamespace]:
    wanted = fields | ({"action": action} if action else {})
    return [SimpleNamespace(**record) for record in records if wanted.items() <= record.items()]
