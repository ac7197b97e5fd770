"""A shortcut changes nothing but speed.

Seeded stories of one job run on a real server. Wherever a shortcut answers, the script is run as
well, from the same keys, and both must leave the same reply, records and expiry times.
"""

import logging
import random
from dataclasses import replace

import pytest

from celery_singleton_lock.config.locks import Need
from celery_singleton_lock.config.settings import Settings
from celery_singleton_lock.merging.envelope import Envelope
from celery_singleton_lock.store import Bid, Call, Store, scripts
from tests.support.clock import START, set_clock, use_the_tests_clock

TTL = 10.5
BOTH_WAYS = """
local function shortcut() %(prelude)s %(shortcut)s end
local function script() %(prelude)s %(script)s end

local function read(text) return string.find(text, '^{') and cjson.decode(text) or text end
local function outcome(reply)
  local seen = {reply = reply and read(reply)}
  for _, key in ipairs(KEYS) do
    seen[key] = {type = redis.call('TYPE', key).ok, ttl = redis.call('PTTL', key)}
    local fields = seen[key].type == 'hash' and redis.call('HGETALL', key) or {'dump', redis.call('DUMP', key) or ''}
    for i = 1, #fields, 2 do seen[key][fields[i]] = read(fields[i + 1]) end
  end
  return seen
end
local function compare(one, other, path)
  if type(one) == 'table' and type(other) == 'table' then
    for name in pairs(one) do compare(one[name], other[name], path .. ' ' .. name) end
    for name in pairs(other) do compare(one[name], other[name], path .. ' ' .. name) end
  elseif one ~= other and not (string.find(path, ' ttl$') and math.min(one, other) > 0 and math.abs(one - other) < 500) then
    redis.call('RPUSH', 'differences', path .. ': ' .. tostring(one) .. ' is not ' .. tostring(other) .. ' after ' .. ARGV[2])
  end
end

local before, saved = outcome(), {}
for _, key in ipairs(KEYS) do saved[key] = redis.call('DUMP', key) end
local reply = shortcut()
local short = outcome(reply or nil)
if not reply then
  compare(short, before, '%(name)s')
  return script()
end
for key, dump in pairs(saved) do
  redis.call('DEL', key)
  if dump then redis.call('RESTORE', key, math.max(before[key].ttl, 0), dump) end
end
compare(short, outcome(script()), '%(name)s')
redis.call('HINCRBY', 'taken', '%(name)s' .. (reply ~= '' and ' ' .. read(reply).kind or ''), 1)
return reply
"""  # noqa: E501


def both_ways(name):
    prelude, shortcut, script = scripts.parts(name)
    if not shortcut:
        return f"{prelude}\n{script}"
    return BOTH_WAYS % {"name": name, "prelude": prelude, "shortcut": shortcut, "script": script}


class Story:
    """Mostly the ordinary way of a job, with something unusual now and then."""

    def __init__(self, store, client, seed):
        self.store, self.client, self.random = store, client, random.Random(seed)
        self.now, self.calls, self.bids = START, [], []
        self.policy = self.random.choice(["join"] * 4 + ["raise", "rerun", "latest"])
        self.stored = self.random.random() < 0.5
        client.delete(*client.keys("{*"), "clock")
        set_clock(client, self.now)
        store.server.epoch = b""
        store.link.greet()

    def rarely(self, *values, usual=None):
        return self.random.choice(values) if self.random.random() < 0.07 else usual

    def tell(self):
        usual = [self.call, self.confirm, *[self.call] * self.random.choice([0, 0, 1, 4])]
        usual += [self.acquire, self.release]
        others = [*usual, self.wait, self.wait, self.revoke, self.fail_over, self.seal]
        others.append(lambda: self.acquire("waiter"))
        for step in usual * 2:
            while self.random.random() < 0.2:
                self.random.choice(others)()
            step()

    def call(self):
        name = f"call{self.random.getrandbits(32)}"
        call = Call(Envelope(f"id-{name}", name), "job:t:1", self.policy, TTL)
        call.policy = self.rarely("join", "latest", usual=self.policy)
        call.stored = self.rarely(True, False, usual=self.stored)
        call.wants_result = call.envelope.watched = self.rarely(False, usual=call.stored)
        call.pinned, call.route = self.rarely(True), self.rarely('"merged":1', usual="")
        call.delay, call.expires = self.rarely(0.01, 5, usual=0), self.rarely(3, 100)
        if self.calls:
            first = self.calls[0][0].envelope
            call.parent = self.rarely(first.id)
            call.envelope.call = self.rarely(first.call, usual=name)
            call.retry = self.rarely(True)
            if call.retry:
                call.envelope.gen = first.gen
        claim = self.store.claim(call)
        if claim.kind == "own":
            call.envelope.gen, call.envelope.rank = claim.gen, claim.rank
            self.calls.append((call, claim.due))

    def confirm(self):
        if self.calls:
            self.store.confirm(*self.rarely(*self.calls, usual=self.calls[-1]))
            self.store.link.command("PING")  # nobody waits for a confirmation

    def acquire(self, waiter=None):
        if not self.calls:
            return
        call, _ = self.rarely(*self.calls, usual=self.calls[-1])
        call = replace(call, envelope=replace(call.envelope), redelivered=self.rarely(True))
        call.envelope.gen = self.rarely(None, usual=call.envelope.gen)
        call.envelope.rank = self.rarely("5", usual=call.envelope.rank)
        needs = [Need(call.record), *self.rarely([Need("lock:a")], usual=[])]
        bid = Bid(f"token{len(self.bids)}", needs, TTL, task_id=call.envelope.id, call=call)
        bid.max_hold, bid.ticket = self.rarely(2), self.rarely("7")
        bid.call, bid.waiter = self.rarely(None, usual=call), waiter
        reserve = self.random.random() < 0.5
        self.store.acquire(bid, patience=TTL if bid.waiter else 0, reserve=reserve)
        self.bids.insert(0 if waiter else len(self.bids), bid)

    def release(self):
        if self.bids:
            bid = self.rarely(*self.bids, usual=self.bids[-1])
            outcome = self.rarely("failure", "retry", "lost", "waiting", usual="success")
            facts = {"copied": self.rarely(True), "interval": self.rarely(20, usual=0)}
            self.store.release(bid, outcome, readable=self.stored, **facts)
            if self.random.random() < 0.9:
                self.calls = []

    def seal(self):
        if self.bids:
            facts = {"copied": self.random.random() < 0.5, "interval": self.random.choice([0, 20])}
            self.store.mark(self.bids[-1], sealed=True, **facts)

    def wait(self):
        self.now += self.random.choice([1, 6, 11, 5000])
        set_clock(self.client, self.now, expire=self.random.random() < 0.5)

    def revoke(self):
        self.store.revoke([call.envelope.id for call, _ in self.calls])

    def fail_over(self):
        self.client.hset(self.store.server.epoch_key, "id", "1 fresh ttl another")
        self.now += 0.125
        set_clock(self.client, self.now)
        self.store.link.greet()
        if self.random.random() < 0.5:
            self.wait()


@pytest.mark.leaves_keys
@pytest.mark.settings(singleton_lock_ttl=TTL)
def test_a_shortcut_leaves_what_its_script_would(app, redis_server, monkeypatch, caplog):
    use_the_tests_clock(monkeypatch, both_ways)
    caplog.set_level(logging.ERROR, "celery_singleton_lock")
    store = Store(Settings.of(app))

    for seed in range(2500):
        Story(store, redis_server.client, seed).tell()

    assert not (found := redis_server.client.lrange("differences", 0, 5)), "\n".join(found)
    taken = redis_server.client.hgetall("taken")
    assert set(taken) == {"claim own", "claim joined", "confirm", "acquire run", "release"}
    assert min(map(int, taken.values())) > 200
