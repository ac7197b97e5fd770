"""Imports run one way, and only ``store/`` knows how a key is named."""

import ast
import re
from importlib.util import resolve_name

import pytest

from harness.binaries import ROOT

PACKAGE = "celery_singleton_lock"
#: A module may import from its own layer and from those after it. "" is the package's top level.
LAYERS = [
    "testing",
    "",
    "ops",
    "worker",
    "merging",
    "locking",
    "store",
    "config",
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


def test_the_package_keeps_to_its_layers():
    sources = {str(p.relative_to(ROOT)): p.read_text() for p in (ROOT / PACKAGE).rglob("*.py")}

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
        ("errors.py", "from .runtime import report"),
        ("ops/a.py", "record = f'lock:{name}'"),
        ("task.py", "key.startswith(b'ran:')"),
    ],
)
def test_the_check_finds_each_kind_of_fault(path, source):
    assert len(list(faults(f"{PACKAGE}/{path}", source))) == 1
