"""Old and new callers and workers on one Redis. A worker takes from the queue named as its side."""

import contextlib
import os

from harness import Journal, RedisServer, wait_until
from tests.drop_in.tasks import SIDES, define, module_of, once_setting
from tests.support.apps import make_app
from tests.support.epochs import write_old_epoch
from tests.support.leaks import check_for_leaks
from tests.support.local_setup import Launcher


class Fleet:
    def __init__(self, server, lease, **more):
        self.redis, self.journal_directory = server.client, os.environ[Journal.VARIABLE]
        self.port = server.port
        settings = {
            "broker_url": server.url,
            "result_backend": server.url,
            "ONCE": once_setting(server.url),
            "singleton_backend_url": server.url,
            "singleton_lock_ttl": lease,
            **more,
        }
        self.apps = {side: make_app(settings) for side in SIDES}
        for side, app in self.apps.items():
            define(app, side)
        self.launcher = Launcher(self.apps["new"], settings, {"concurrency": 3})

    def start_worker(self, side, queue=None, **options):
        app, args = f"tests.drop_in.{side}_app:app", ["-Q", queue or side]
        return self.launcher.start_worker(app=app, args=args, **options)

    def call(self, side, name, job, on, options=None, **plan):
        """The call's result, or None if it was refused as a duplicate."""
        duplicate = (
            module_of(side, "celery_once").AlreadyQueued,
            module_of(side, "celery_singleton").DuplicateTaskError,
        )
        with contextlib.suppress(*duplicate):
            return self.apps[side].tasks[name].apply_async([job, plan], queue=on, **options or {})
        return None

    def key(self, name, job):
        """The key as the real package names it."""
        task = self.apps["old"].tasks[name]
        return (
            task.get_key([job], {})
            if name.startswith("once")
            else task.generate_lock(name, [job], {})
        )

    def has_key(self, name, job):
        return bool(self.redis.exists(self.key(name, job)))

    def seconds_left(self, name, job):
        """-1 for a key without a timeout, and -2 for no key."""
        return self.redis.ttl(self.key(name, job))

    def wait_for_timeout_back(self, name, job):
        """Waits until the key lasts for ever, or for minutes, and so is on no lease."""
        wait_until(
            lambda: (left := self.seconds_left(name, job)) == -1 or left > 500, "the key's timeout"
        )

    def wait_for_no_key(self, name, job):
        wait_until(lambda: not self.has_key(name, job), f"the key of {job} to go", timeout=15)


@contextlib.contextmanager
def running_fleet(lease, **settings):
    with RedisServer() as server:
        write_old_epoch(server.client)
        fleet = Fleet(server, lease, **settings)
        try:
            yield fleet
            check_for_leaks([server.client])
        finally:
            fleet.launcher.close()
            for app in fleet.apps.values():
                app.test_is_over = True
                app.close()
