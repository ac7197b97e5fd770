"""Pickles and loads what users can store, with whichever release this process imports.

``write`` prints the samples as JSON, as in ``pickles.json``. ``read`` loads such JSON from its
standard input, and prints what each object holds.
"""

import base64
import inspect
import json
import pickle
import sys

from celery import Celery

import celery_singleton_lock as library
from celery_singleton_lock import Lock, LockStatus, SingletonTask
from celery_singleton_lock.store.admin import Entry

app = Celery("pickling", broker="memory://", backend="cache+memory://")


@app.task(base=SingletonTask, name="job")
def job():
    pass


def objects():
    own = job.AsyncResult("own id")
    (joined,) = [cls for cls in type(own).__subclasses__() if cls.__name__ == "JoinedResult"]
    entry = Entry("running", "account:7", "job", "own id", worker="celery@web1")
    found = {
        "lock": Lock("account:7", limit=3),
        "result": own,
        "joined result": joined("first id", app=app, parent=own),
        "status": LockStatus("running", "own id", [entry], {"account:7": [entry]}, 0, "It runs."),
    }
    if "rate" in inspect.signature(Lock).parameters:
        found["lock with a rate"] = Lock("api", rate="10/s", burst=5)
    if control := getattr(library, "control", None):
        listed = control.ListedEntry("waiting", "account:7", "job", "own id", waiters=2)
        found |= {
            "cancelled call": control.CancelledCall("job", "own id", "queued"),
            "finding": control.Finding("ok", "version", "Redis 7"),
            "listing": control.Listing([listed], [listed], [], 0, []),
            "pause": control.Pause(5, False, entry),
            "release": control.Release([(entry, "released")], found["status"]),
            "sweep": control.Sweep(False, 1, ["lock:a"], [], []),
        }
    for name in library.__all__:
        if inspect.isclass(cls := getattr(library, name)) and issubclass(cls, BaseException):
            found[name] = cls("text")
    return found


def contents(value):
    """Its class, and every public field that the release in this process gives it."""
    if isinstance(value, BaseException):
        return [type(value).__name__, str(value)]
    if hasattr(value, "joined"):
        return [type(value).__name__, value.as_tuple(), value.joined, value.state]
    return repr(value)


def write():
    return {
        name: base64.b64encode(pickle.dumps(each, 4)).decode() for name, each in objects().items()
    }


def read(samples):
    return {name: contents(pickle.loads(base64.b64decode(text))) for name, text in samples.items()}


if __name__ == "__main__":
    answer = write() if sys.argv[1] == "write" else read(json.load(sys.stdin))
    json.dump(answer, sys.stdout)
