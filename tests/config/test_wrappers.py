"""What a decorator does to the positions of a task's arguments is read from its running code."""

import functools
import textwrap
from pathlib import Path

import pytest

from celery_singleton_lock import IdentityError, SingletonTask
from celery_singleton_lock.config.wrappers import Shift, Wrappers
from tests.support import decorators
from tests.support.apps import make_app

pytestmark = pytest.mark.core


def sync(db, account, days=1, pages=2):
    pass


def identities(decorator):
    """What each of some calls is taken for, under each kind of ``unique_on``."""
    app, found = make_app({"broker_url": "memory://"}), []
    for unique_on in (None, ["account"]):
        options = {"name": str(unique_on), "unique_on": unique_on, "lazy": False, "shared": False}
        task = app.task(decorator(sync), base=SingletonTask, **options)
        for args in [(7,), (7, 5), (8, 5), (7, 5, 1)]:
            try:
                found.append(task.singleton_options.job(args, {}).identity)
            except IdentityError as error:
                found.append(str(error))
    return found


@pytest.mark.parametrize("on_disk", ["nothing", "another version"])
def test_an_identity_does_not_depend_on_the_source_file(tmp_path, on_disk):
    # At other line numbers its code equals no code that was read before, so no cache can answer.
    source = "\n" * len(on_disk) + Path(decorators.__file__).read_text()
    path, loaded = tmp_path / "decorators.py", {}
    if on_disk == "another version":
        path.write_text(source.replace('"connection", ', ""))
    exec(compile(source, path, "exec"), loaded)

    for name in ("with_db", "with_db_second", "with_db_prepended", "takes_tenant", "timed"):
        assert identities(loaded[name]) == identities(getattr(decorators, name)), name


UNREADABLE = "unreadable"
#: The name and parameters of a wrapper of ``f``, its body, and how it moves arguments.
WRAPPERS = [
    ("def w(*args, **kw)", "return f(*args, db=db, **kw)", None),
    ("def w(self, x, *, y)", "return f(self, int(x), y=y)", None),
    ("def w(*args)", "try: return f(*args)\nfinally: log(f.__name__, f.cache.get(args))", None),
    ("def w(*args)", "return f(a if b else c, *args)", Shift(0, 1, 0)),
    ("def w(x, y)", "return f(g() or h, x, y=y)", Shift(0, 1, 0)),
    ("def w(x, y)", "return f(y, x)", Shift(0, 1, 1)),
    ("def w(x, y)", "return f(lambda: x, not y, x, y, z=1 < x < 2)", Shift(0, 2, 0)),
    (
        "def w(self, *args, **kw)",
        "return f(self, [i for i in y], *args, k=1, **kw)",
        Shift(1, 1, 0),
    ),
    ("def w(t, *args)", "return f(*args, f'{t!r:>{n}}', {k: v for k, v in z})", Shift(0, 0, 1)),
    ("def w(x, *args)", "for i in range(3): f(x, *(1, 2), *args)", Shift(1, 2, 0)),
    ("def w(*args)", "args = other = (db,) + args\nreturn f(*args)", Shift(0, 1, 0)),
    ("def w(*args)", "try: f(*args)\nexcept E:\n with s() as db: f(db, *args)", Shift(0, 1, 0)),
    ("def w(x, *args)", "def run(): return f(x, db, *args)\nreturn retry(run)", Shift(1, 1, 0)),
    ("async def w(*args)", "async with s() as db: await f(await db.x(), *args)", Shift(0, 1, 0)),
    ("def w(*args)", "return f(*args[1:])", UNREADABLE),
    ("def w(*args)", "args += (db,)\nreturn f(*args)", UNREADABLE),
    ("def w(*args)", "f(*args)\nreturn pool.submit(f, db, *args)", UNREADABLE),
    ("def w(*args)", "return (lambda *args: f(*args))(db, *args)", UNREADABLE),
]


@pytest.mark.parametrize(("head", "body", "expected"), WRAPPERS)
def test_a_wrapper_is_read_the_same_by_each_version_of_python(head, body, expected):
    names = {}
    exec(f"def decorate(f):\n {head}:\n{textwrap.indent(body, '  ')}\n return w", names)

    read = Wrappers(functools.wraps(sync)(names["decorate"](sync)))

    assert (read.shift if read.understood else UNREADABLE) == expected
