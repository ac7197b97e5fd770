"""A process that makes calls and holds locks when a test tells it to, over XML-RPC on loopback."""

import sys
import threading
from xmlrpc.server import SimpleXMLRPCServer

from celery_singleton_lock import DuplicateTask, LockUnavailable, hold
from harness.ports import HOST
from tests.support import TIMEOUT
from tests.support.worker_app import app
from tests.upgrade.command_line import singleton
from tests.upgrade.tasks import TASKS, loaded_from, tail, work


class Commands:
    def __init__(self):
        self._results = {}

    def loaded_from(self):
        return loaded_from()

    def call(self, task, key, plan, options):
        """What happened ("sent", "joined" or "refused"), and the id that the caller was given."""
        try:
            result = TASKS[task].apply_async((key, plan), **options)
        except DuplicateTask as duplicate:
            self._results[plan["call"]] = app.AsyncResult(duplicate.task_id)
            return "refused", duplicate.task_id
        self._results[plan["call"]] = result
        return "joined" if result.joined else "sent", result.id

    def chain(self, task, key, plan, options, tail_options):
        """As ``call``, with the id of the first step."""
        steps = TASKS[task].s(key, plan).set(**options) | tail.s().set(**tail_options)
        result = self._results[plan["call"]] = steps.delay()
        return "sent", result.parent.id

    def outcome(self, call):
        """The call's value, or the name of its exception."""
        value = self._results.pop(call).get(TIMEOUT, interval=0.01, propagate=False)
        return type(value).__name__ if isinstance(value, Exception) else value

    def hold(self, key, plan):
        """Starts a thread that works inside ``hold()``."""

        def block():
            with hold(key, wait=TIMEOUT, app=app) as lease:
                work(key, plan, lease)

        threading.Thread(target=block, daemon=True).start()

    def is_free(self, key):
        try:
            with hold(key, wait=0, app=app):
                return True
        except LockUnavailable:
            return False

    def singleton(self, *words):
        return singleton(app, *words)

    def waiting(self, task, key):
        """The task ids in line for the job or for its lock. A ``hold()`` has none."""
        status = TASKS[task].lock_status(key, {})
        entries = status.locks.get(key, status.jobs)
        return [entry.task_id or None for entry in entries if entry.state == "waiting"]


if __name__ == "__main__":
    server = SimpleXMLRPCServer((HOST, int(sys.argv[1])), logRequests=False, allow_none=True)
    server.register_instance(Commands())
    print("Taking commands.", flush=True)
    server.serve_forever()
