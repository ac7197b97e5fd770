"""A process that makes the calls that it is told to, over XML-RPC on loopback, and records them."""

import importlib
import sys
import time
from types import ModuleType
from typing import Any
from xmlrpc.server import SimpleXMLRPCServer

from celery import uuid

from chaos import ordinary
from chaos.log import record
from harness.ports import HOST


class Caller:
    def __init__(self, tasks: ModuleType) -> None:
        self._tasks = tasks

    def call_ordinary(self, acks_late: bool, plan: dict, countdown: float | None) -> None:
        call = plan | {"id": uuid(), "acks_late": acks_late, "at": time.monotonic()}
        task = ordinary.late if acks_late else ordinary.early
        try:
            task.apply_async([plan], task_id=call["id"], countdown=countdown)
        except Exception as error:
            call["error"] = repr(error)
        record("ordinary_call", end=time.monotonic(), **call)

    def call_singleton(
        self, kind: str, name: str, args: list, countdown: float | None, tenant: str | None
    ) -> None:
        from celery_singleton_lock import DuplicateTask

        tasks = self._tasks
        task, plan = getattr(tasks, name), args[-1]
        options: dict[str, Any] = {"headers": {tasks.TENANT: tenant}} if tenant else {}
        call: dict[str, Any] = {"call": plan["call"], "kind": kind, "job": plan["job"]}
        call |= {"tenant": tenant, "countdown": countdown, "acks_late": task.acks_late}
        call |= {"version": tasks.VERSION, "at": time.monotonic()}
        try:
            if kind == "chain":
                call["head"] = uuid()
                head = task.s(*args).set(task_id=call["head"], **options)
                result = (head | tasks.tail.s()).delay()
            elif kind == "send_task":
                result = tasks.app.send_task(task.name, args, **options)
            else:
                # Some calls of "cancelled" wait too, so that a cancel finds a line of them.
                waits = kind == "cancelled" and not tenant and plan["call"] % 3 == 0
                options |= {"on_duplicate": "wait"} if kind == "override" or waits else {}
                result = task.apply_async(args, countdown=countdown, **options)
                call["joined"] = getattr(result, "joined", False)
            call["id"] = result.id
        except DuplicateTask as duplicate:
            call["id"] = duplicate.task_id
        except Exception as error:
            call["error"] = repr(error)
        record("call", end=time.monotonic(), **call)

    def cancel(self, name: str, key: str, job: str) -> None:
        """``clock`` is the wall-clock time at which it returned, to compare with fences."""
        cancel: dict[str, Any] = {"job": job, "at": time.monotonic()}
        try:
            found = getattr(self._tasks, name).cancel_job(key)
            cancel["found"] = {call.task_id: call.was for call in found}
        except Exception as error:
            cancel["error"] = repr(error)
        record("cancel", end=time.monotonic(), clock=time.time(), **cancel)

    def record_results(self, task_ids: list[str]) -> None:
        """Records what a caller that holds each of these ids can read."""
        for task_id in task_ids:
            meta = self._tasks.app.backend.get_task_meta(task_id)
            value, error = meta["result"], None
            if isinstance(value, BaseException):
                value, error = str(value), type(value).__name__
            record("result", id=task_id, state=meta["status"], value=value, error=error)


if __name__ == "__main__":
    module, port = sys.argv[1:]
    server = SimpleXMLRPCServer((HOST, int(port)), logRequests=False, allow_none=True)
    server.register_instance(Caller(importlib.import_module(module)))
    print("Taking calls.", flush=True)
    server.serve_forever()
