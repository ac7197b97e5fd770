"""The scripts on a clock that a test sets, so that leases lapse without a sleep."""

import functools

from celery_singleton_lock.store import connection, scripts, server

#: What the server would do by itself, were its clock the scripts' clock.
_EXPIRE = """
local real = redis.call('TIME')
for _, key in ipairs(redis.call('KEYS', '{*')) do
  local left = redis.call('PTTL', key)
  if left >= 0 and real[1] + real[2] / 1e6 + left / 1e3 <= tonumber(ARGV[1]) then
    redis.call('DEL', key)
  end
end
"""
#: Far enough ahead that the server expires nothing.
START = 4_000_000_000


def use_the_tests_clock(monkeypatch, users=(connection, server), original=scripts.script):
    """``users`` are the modules that send scripts, the one that packs requests first."""

    @functools.cache
    def script(name):
        text, real = original(name).source.decode(), "redis.call('TIME')"
        assert real in text
        return scripts.Script.of(text.replace(real, "redis.call('HMGET', 'clock', 's', 'us')"))

    for module in users:
        monkeypatch.setattr(module, "script", script)
    # This one has no request with a real script in its cache.
    monkeypatch.setattr(users[0], "_template", functools.cache(users[0]._template.__wrapped__))


def set_clock(client, now, *, expire=True):
    client.hset("clock", mapping={"s": int(now), "us": round(now % 1 * 1e6)})
    if expire:
        client.eval(_EXPIRE, 0, now)
