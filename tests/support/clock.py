"""The scripts on a clock that a test sets, so that leases lapse without a sleep."""

import functools

from celery_singleton_lock.store import scripts, server, wire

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


def use_the_tests_clock(monkeypatch, assemble=lambda name: "\n".join(scripts.parts(name))):
    @functools.cache
    def script(name):
        text, real = assemble(name), "redis.call('TIME')"
        assert real in text
        return scripts.Script.of(text.replace(real, "redis.call('HMGET', 'clock', 's', 'us')"))

    for module in (wire, server):
        monkeypatch.setattr(module, "script", script)
    monkeypatch.setattr(wire, "_template", wire._template.__wrapped__)  # which keeps no request


def set_clock(client, now, *, expire=True):
    client.hset("clock", mapping={"s": int(now), "us": round(now % 1 * 1e6)})
    if expire:
        client.eval(_EXPIRE, 0, now)
