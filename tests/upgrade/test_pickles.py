"""What a release pickled loads in every later one, and the last release loads what this one does.

``pickles.json`` has the output of ``pickling.py write`` under each release. Add a release's
samples, and change none.
"""

import base64
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from celery_singleton_lock import Lock, pickles
from harness import running_on
from harness.versions import RELEASED_VERSION
from tests.support import TIMEOUT

SAMPLES = json.loads(Path(__file__).with_name("pickles.json").read_text())


def run(version, command, samples=None):
    done = subprocess.run(
        [sys.executable, "-m", "tests.upgrade.pickling", command],
        input=json.dumps(samples),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        check=False,
        **running_on(version, dict(os.environ)),
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def written_now():
    return run("current", "write")


def test_each_releases_samples_load_as_the_objects_that_this_one_makes(written_now):
    releases = SAMPLES | {"now": written_now}
    samples = {f"{v}: {name}": text for v in releases for name, text in releases[v].items()}

    loaded = run("current", "read", samples)

    assert loaded == {key: loaded[f"now: {key.partition(': ')[2]}"] for key in samples}
    assert loaded["0.1.1: joined result"][1:3] == [
        [["first id", [["own id", None], None]], None],
        True,
    ]


def test_a_process_loads_a_sample_before_it_has_imported_the_library():
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).limit)"
    sample = base64.b64decode(SAMPLES["0.1.1"]["lock"])

    assert subprocess.check_output([sys.executable, "-c", program], input=sample) == b"3\n"


def test_the_last_release_loads_what_this_one_pickles(written_now):
    known = SAMPLES[RELEASED_VERSION]

    loaded = run("released", "read", {name: written_now[name] for name in known})

    assert loaded == run("released", "read", known)


def test_a_class_that_moves_to_another_file_keeps_its_name_in_pickles(monkeypatch):
    before = pickle.dumps(Lock("a"))
    monkeypatch.setattr(Lock, "__module__", "celery_singleton_lock.elsewhere")
    monkeypatch.delitem(sys.modules, "celery_singleton_lock.config.locks")

    pickles.register_module_names()

    assert pickle.dumps(Lock("a")) == before
    assert pickle.loads(before) == Lock("a")
