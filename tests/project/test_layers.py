"""Imports run one way, only ``store/`` knows how a key is named, and only the two ``patches/``
folders use or replace what other libraries keep to themselves."""

import ast
import re
from importlib.util import resolve_name

import pytest

from harness.binaries import ROOT
from tests.support.foreign_names import Finder

PACKAGE = "celery_singleton_lock"
#: A module may import from its own layer and from those after it. "" is the package's top level.
LAYERS = [
    "drop_in",
    "testing",
    "",
    "ops",
    "worker",
    "merging",
    "locking",
    "store",
    "config",
    "patches",
    "runtime",
    "free",
]
FREE = ("errors", "signals")
#: The start of a key's or a channel's name. What comes before that is a setting.
KEY = re.compile(r"(^|[:*])(job|lock|line|variants|ran|wake|idle):(?! )")


def layer_of(module):
    part = [*module.split("."), ""][1]
    if part in FREE:
        return LAYERS.index("free")
    return LAYERS.index(part if (ROOT / PACKAGE / part).is_dir() else "")


def imported(package, tree):
    """Wherever the import stands: in a function too, and under ``TYPE_CHECKING``."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def faults(path, source):
    module, tree = path.removesuffix(".py").replace("/", "."), ast.parse(source)
    outside_store = LAYERS[layer_of(module)] != "store"
    for name in imported(module.rpartition(".")[0], tree):
        if name.split(".")[0] == PACKAGE and layer_of(name) < layer_of(module):
            yield f"{path} imports {name}, which is above it"
    for node in ast.walk(tree) if outside_store else ():
        text = node.value if isinstance(node, ast.Constant) else None
        if KEY.search(text.decode("latin-1") if isinstance(text, bytes) else str(text)):
            yield f"{path} has part of a key's name in line {node.lineno}"


@pytest.fixture(scope="module")
def sources():
    return {str(p.relative_to(ROOT)): p.read_text() for p in (ROOT / PACKAGE).rglob("*.py")}


def test_the_package_keeps_to_its_layers(sources):
    assert {layer_of(path.removesuffix(".py").replace("/", ".")) for path in sources} == set(
        range(len(LAYERS))
    )
    assert [fault for path, text in sources.items() for fault in faults(path, text)] == []


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("store/a.py", "if TYPE_CHECKING:\n    from ..locking.lease import Lease"),
        ("config/a.py", "def f():\n    from .. import store"),
        ("worker/brokers/__init__.py", "from ...task import SingletonTask"),
        ("merging/a.py", f"import {PACKAGE}.ops.cli"),
        ("locking/a.py", "from .. import hold"),
        ("task.py", "from .drop_in import celery_once"),
        ("testing/a.py", "from ..drop_in.task import DropInTask"),
        ("errors.py", "from .runtime import report"),
        ("ops/a.py", "record = f'lock:{name}'"),
        ("task.py", "key.startswith(b'ran:')"),
    ],
)
def test_the_check_finds_each_kind_of_fault(path, source):
    assert len(list(faults(f"{PACKAGE}/{path}", source))) == 1


PATCHES = (f"{PACKAGE}/patches/", f"{PACKAGE}/worker/patches/")
#: By file, the assignments that the finder takes for patches, and why each is none.
NOT_PATCHES = {
    "base.py": {
        "vars(__call__).update(takes_locks=__call__": "the function is this library's",
        "vars(task)[name]": "the task is an instance of this library's class",
    },
    "worker/pool/attempt.py": {"setattr(self._request": "the attribute is this library's header"},
    "intercept.py": {"setattr(self._method()": "it passes on an assignment that the user made"},
    "pickles.py": {"setattr(module": "the module is this library's"},
    "locking/lease_table.py": {"self._close.atexit": "weakref documents that it can be set"},
    "merging/publish.py": {"result.ignored": "the result is an instance of this library's class"},
}


@pytest.fixture(scope="module")
def outside_patches(sources):
    return {
        path.removeprefix(f"{PACKAGE}/"): text
        for path, text in sources.items()
        if not path.startswith(PATCHES)
    }


@pytest.fixture(scope="module")
def finder(outside_patches):
    return Finder(outside_patches.values())


def test_only_patches_use_the_private_names_of_other_libraries(finder, outside_patches):
    assert [
        f"{path}:{line} uses {name}"
        for path, text in outside_patches.items()
        for line, name in finder.private_names(text)
    ] == []


def test_only_patches_assign_to_the_objects_of_other_libraries(finder, outside_patches):
    assert [
        f"{path}:{line} assigns to {target}"
        for path, text in outside_patches.items()
        for line, target in finder.assignments(text)
        if target not in NOT_PATCHES.get(path, ())
    ] == []


def test_each_exception_to_that_rule_is_still_in_use(finder, outside_patches):
    for path, targets in NOT_PATCHES.items():
        assert {target for _, target in finder.assignments(outside_patches[path])} == set(targets)


def test_each_patch_says_what_happens_without_it(sources):
    docstrings = {
        f"{path}: {node.name}": ast.get_docstring(node) or ""
        for path, text in sources.items()
        for node in ast.walk(ast.parse(text))
        if any(
            ast.unparse(each).startswith("patch(") for each in getattr(node, "decorator_list", ())
        )
    }

    assert docstrings
    assert [
        name for name, text in docstrings.items() if not re.search(r"\n\n(If|With)", text)
    ] == []


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("request._payload[2]", "_payload"),
        ("self._consumer.controller.semaphore._waiting.clear()", "_waiting"),
        ("class Mine(Request):\n    def workflow(self): return self._payload", "_payload"),
        ("getattr(producer, '_batch_local', None)", "_batch_local"),
        ("'_decorated' in vars(cls)", "_decorated"),
        ("vars(pool)['_cache']", "_cache"),
        ("from celery import _state", "_state"),
        ("import redis._parsers.base", "_parsers"),
        ("signals.task_postrun.receivers.reverse()", "receivers"),
    ],
)
def test_the_finder_sees_each_way_to_use_a_private_name(finder, source, name):
    assert [found for _, found in finder.private_names(source)] == [name]


@pytest.mark.parametrize(
    "source",
    [
        "channel.basic_ack = acknowledge",
        "first, self._channel.basic_consume = 1, consume",
        "del consumer.on_task_request",
        "from celery import Task\nTask.name = 'also a field of this library'",
        "from celery.worker.control import Panel\nPanel.data['revoke'] = revoke",
        "setattr(channel, name, wrapper)",
        "vars(channel)['basic_ack'] = acknowledge",
        "vars(client).update(socket_timeout=1)",
        "mock.patch.object(type(app), 'backend', backend)",
    ],
)
def test_the_finder_sees_each_way_to_assign(finder, source):
    assert len(list(finder.assignments(source))) == 1


def test_the_finder_passes_what_is_the_librarys_own(finder):
    source = """
class Counter:
    def __init__(self, request, other):
        self._count = other._count + self._first()
        request.singleton_counter = self
        other.count = point._replace(x=1)
    def _first(self):
        self.count = getattr(self, "_count", 0)
"""
    assert [*finder.private_names(source), *finder.assignments(source)] == []
