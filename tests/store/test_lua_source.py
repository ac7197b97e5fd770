"""A script that defines its included functions on first use does what its files say."""

import re
from importlib.resources import files

import pytest
import redis

from celery_singleton_lock.store import lua_source
from celery_singleton_lock.store.lua_source import text_of

PACKAGES = ("celery_singleton_lock.store", "celery_singleton_lock.worker.brokers.redis")
INCLUDED = """
local LIMIT, OTHER = 1, 2
local STEP = 3 -- it's a comment
local DASHES = '-- STEP'
local calls = 0
local function count()
  calls = calls + STEP

  return calls
end
local function on_one_line() return count() end
local function factorial(n)
  return n < 2 and 1 or n * factorial(n - 1)
end
local function unused()
  return nil
end
"""


@pytest.fixture
def run(monkeypatch, redis_server):
    def run(own):
        monkeypatch.setattr(lua_source, "_read", lambda name, _: own if name == "s" else INCLUDED)
        return redis_server.client.eval(text_of("s"), 0)

    return run


@pytest.mark.parametrize(
    ("own", "reply"),
    [
        ("count() return {count(), calls, LIMIT + OTHER}", [6, 6, 3]),
        ("return {on_one_line(), factorial(4), select(2, pcall(factorial, 3))}", [3, 24, 6]),
        ("return DASHES..count()..'count' .. \"STEP\" -- count", "-- STEP3countSTEP"),
        ("local t = {} t.count = 7 return {t.count, DASHES:len()}", [7, 7]),
        ("return count == count and 1", 1),
    ],
)
def test_names_keep_their_meaning(run, own, reply):
    assert run(own) == reply


def test_only_the_functions_that_a_run_uses_are_defined(run):
    assert run("count() local n = 0 for _ in pairs(functions) do n = n + 1 end return n") == 1


@pytest.mark.parametrize("own", ["local count = 1", "return {STEP = 1}", "for count in f do end"])
def test_a_variable_with_an_included_name_is_refused(run, own):
    with pytest.raises(redis.ResponseError, match="compiling"):
        run(own)


def test_every_script_compiles_and_includes_no_name_twice(redis_server):
    for package in PACKAGES:
        for path in (files(package) / "lua").iterdir():
            if not path.name.startswith("_"):
                name = path.name.removesuffix(".lua")
                redis_server.client.script_load(text_of(name, package))
                included = lua_source._includes_of(path.read_text(), package)
                text = "\n".join([lua_source._read("_prelude", package), *included])
                names = re.findall(r"(?m)^local (?:function )?(\w+)", text)
                assert len(names) == len(set(names)), name
