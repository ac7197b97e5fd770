"""Who takes part, each set up as its own README says.

Each is imported only when it is set up, so that no library's signal handlers run in another's
processes.
"""

from collections.abc import Callable
from dataclasses import dataclass

from celery import Celery, Task

from benchmarks import floor

PLAIN = "celery"
OURS = "celery-singleton-lock"
FLOOR = "four-bare-requests"


@dataclass(frozen=True)
class Setup:
    base: type[Task]
    #: What a duplicate call raises.
    refusals: tuple[type[Exception], ...] = ()


def _plain(app: Celery, lock_url: str) -> Setup:
    return Setup(app.Task)


def _once(app: Celery, lock_url: str) -> Setup:
    from celery_once import AlreadyQueued, QueueOnce

    app.conf.ONCE = {
        "backend": "celery_once.backends.Redis",
        "settings": {"url": lock_url, "default_timeout": 3600},
    }
    return Setup(QueueOnce, (AlreadyQueued,))


def _singleton(app: Celery, lock_url: str) -> Setup:
    from celery_singleton import Singleton

    app.conf.singleton_backend_url = lock_url
    return Setup(Singleton)


def _once_task(app: Celery, lock_url: str) -> Setup:
    import celery_once_task as library

    library.configure(redis_url=lock_url)
    library.setup_once_task_signals()
    app.steps["worker"].add(library.OnceTaskUnlockBootStep)
    return Setup(library.OnceTask)


def _ours(app: Celery, lock_url: str) -> Setup:
    from celery_singleton_lock import SingletonTask

    app.conf.singleton_lock_url = lock_url
    return Setup(SingletonTask)


#: By the name of the distribution.
CONTENDERS: dict[str, Callable[[Celery, str], Setup]] = {
    PLAIN: _plain,
    "celery-once": _once,
    "celery-singleton": _singleton,
    "celery-once-task": _once_task,
    OURS: _ours,
}
#: With the floor, which is no library, and takes part only in the measure "jobs".
SETUPS = CONTENDERS | {FLOOR: lambda app, lock_url: Setup(floor.task_class(lock_url))}
