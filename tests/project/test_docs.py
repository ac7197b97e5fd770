"""The code in the README and the docs runs, and their links lead somewhere."""

import ast
import inspect
import itertools
import os
import re
import subprocess
import sys

import pytest
from celery import Celery

import celery_singleton_lock as library
from celery_singleton_lock.config import option_names, policies, setting_names
from harness import Worker, network_guard
from harness.binaries import ROOT
from tests.support import TIMEOUT
from tests.support.leaks import check_for_leaks

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def save_files(page, directory):
    """Writes each code block that opens with a file's name."""
    for name, code in re.findall(r"```python\n# (\S+\.py)\n(.*?)```", page.read_text(), re.DOTALL):
        (directory / name).write_text(code)


def set_up_project(directory, redis_url, *pages):
    """Saves the files of the README and of those pages. Returns the environment that they need."""
    for page in (ROOT / "README.md", *(ROOT / "docs" / name for name in pages)):
        save_files(page, directory)
    return {"REDIS_URL": redis_url, "PYTHONPATH": str(ROOT)}


def python(*args, cwd, env):
    return subprocess.run(
        [sys.executable, *args],
        cwd=cwd,
        env=network_guard.passed_on(os.environ | env),
        capture_output=True,
        text=True,
        timeout=2 * TIMEOUT,
        check=False,
    )


@pytest.mark.core
def test_the_readme_runs_as_written(redis_server, tmp_path):
    env = set_up_project(tmp_path, redis_server.url)
    session = re.search(r"```pycon\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1]
    (tmp_path / "session.txt").write_text(session)

    with Worker("tasks", env=env, cwd=tmp_path) as worker:
        done = python("-m", "doctest", "-v", "session.txt", cwd=tmp_path, env=env)
        check_for_leaks([redis_server.client])

    assert done.returncode == 0, done.stdout
    assert "4 passed" in done.stdout
    assert worker.logs().count("] received") == 1


def test_the_testing_page_runs_without_a_server(tmp_path):
    env = set_up_project(tmp_path, f"redis+socket://{tmp_path}/none.sock", "testing.md")

    done = python("-m", "pytest", "-q", cwd=tmp_path, env=env)

    assert "3 passed" in done.stdout, done.stdout


def test_the_async_page_serves_requests_in_turn(redis_server, tmp_path):
    env = set_up_project(tmp_path, redis_server.url, "async.md")
    program = (
        "import asyncio, web\n"
        "async def main():\n"
        "    print(sorted(await asyncio.gather(*(web.deposit(7, 5) for _ in range(3)))))\n"
        "asyncio.run(main())"
    )

    done = python("-c", program, cwd=tmp_path, env=env)

    assert done.stdout == "[5, 10, 15]\n", done.stderr


@pytest.mark.core
def test_the_typing_page_makes_tasks_that_run(redis_server, tmp_path):
    env = set_up_project(tmp_path, redis_server.url, "typing.md")
    program = "import tasks, billing as b; print(b.invoice(7), b.remind(7), b.invoice.on_duplicate)"

    done = python("-c", program, cwd=tmp_path, env=env)

    assert done.stdout == "invoice 7 True rerun\n", done.stderr


def test_the_rate_recipe_spaces_its_calls(redis_server, tmp_path):
    env = set_up_project(tmp_path, redis_server.url, "locks.md")
    program = (
        "import time, api\n"
        "began = time.time()\n"
        "results = [api.call_api.delay(7) for _ in range(6)]\n"
        "print(max(each.get() for each in results) - began)"
    )

    with Worker("api", env=env, cwd=tmp_path):
        done = python("-c", program, cwd=tmp_path, env=env)
        check_for_leaks([redis_server.client])

    assert float(done.stdout) > 0.48, done.stderr


def test_the_reference_has_every_policy_option_setting_and_exception():
    page = (ROOT / "docs" / "reference.md").read_text()
    exported = [getattr(library, name) for name in library.__all__]
    errors = [
        each for each in exported if inspect.isclass(each) and issubclass(each, BaseException)
    ]
    names = {
        *(f'"{name}"' for name in policies.POLICIES),
        *option_names.NAMES,
        *library.SingletonTask.__annotations__,
        *setting_names.NAMES,
        *(each.__name__ for each in errors if each is not library.SingletonError),
    }

    assert names - set(re.findall(r"^\| `([^`]+)` \|", page, re.MULTILINE)) == set()
    for function in (library.Lock, library.hold):
        written = re.search(rf"`{function.__name__}\(([^)]+)\)`", page)[1]
        assert set(inspect.signature(function).parameters) <= set(re.findall(r"\w+", written))


def table_after(page, heading):
    """The cells of each row of the first table after that heading, with its header first."""
    text = (ROOT / "docs" / page).read_text().partition(f"# {heading}\n")[2]
    header, _, *rows = re.search(r"(?m)(^\|.*\n)+", text)[0].splitlines()
    return [line.strip("| ").split(" | ") for line in (header, *rows)]


def test_the_reference_says_which_options_each_policy_refuses():
    values = {"unique_on": "x", "min_interval": 5, "debounce": 1, "max_wait": 20}
    header, *rows = table_after("reference.md", "Which option goes with which policy")

    def is_refused(**options):
        def body(x): ...

        app = Celery(set_as_current=False)
        try:
            app.task(base=library.SingletonTask, max_hold=5, lazy=False, **options)(body)
        except library.ConfigurationError:
            return True
        return False

    listed = set()
    for title, *cells in rows:
        locks = ["a"] if "with `locks`" in title else []
        listed.update(names := re.findall(r'"(\w+)"', title))
        for policy, (column, cell) in itertools.product(names, zip(header[1:], cells, strict=True)):
            option = {column.strip("`"): values.get(column.strip("`"), True)}
            refused = is_refused(on_duplicate=policy, locks=locks, **option)
            assert refused == (cell == "error"), (title, option)
    assert listed == set(policies.POLICIES)


def test_the_monitoring_page_has_each_log_action_with_its_level():
    documented = {
        action: level
        for actions, level, _ in table_after("monitoring.md", "Logs")[1:]
        for action in re.findall(r"`(\w+)`", actions)
    }
    source = [path.read_text() for path in (ROOT / "celery_singleton_lock").rglob("*.py")]
    calls = (node for text in source for node in ast.walk(ast.parse(text)))
    # An action follows its level, as in log(logging.INFO, "merged", ...).
    logged = {
        (action.value, level.attr)
        for call in calls
        if isinstance(call, ast.Call)
        for level, action in itertools.pairwise(call.args)
        if ast.unparse(level).startswith("logging.") and isinstance(action, ast.Constant)
    }

    assert ("merged", "INFO") in logged
    assert logged - documented.items() == set()
    assert [name for name in documented if f'"{name}"' not in "".join(source)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
