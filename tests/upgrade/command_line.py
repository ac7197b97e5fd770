"""``celery singleton`` of whichever version this process runs."""

import json
import pkgutil
import re
from pathlib import Path
from types import SimpleNamespace

from click.testing import CliRunner

import celery_singleton_lock


def singleton(app, *words):
    """The exit code and the JSON. The installed entry point would fit only one of the versions."""
    project = Path(celery_singleton_lock.__file__).parents[1] / "pyproject.toml"
    (entry_point,) = re.findall(r'^singleton = "(.+)"$', project.read_text(), re.MULTILINE)
    command, context = pkgutil.resolve_name(entry_point), SimpleNamespace(app=app)
    done = CliRunner().invoke(command, [*words, "--json"], obj=context, catch_exceptions=False)
    return done.exit_code, json.loads(done.stdout)
