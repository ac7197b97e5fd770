-- Opens every script but epoch.lua.
--   KEYS[1]  the epoch
--   ARGV[1]  the epoch's id as the client knows it
--   ARGV[2]  the script's arguments, as one JSON object; what is unset is left out
-- Times are milliseconds on the server's clock. The reply is JSON or empty; nil if the epoch has changed.

if redis.call('HGET', KEYS[1], 'id') ~= ARGV[1] then return false end

local a = cjson.decode(ARGV[2])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local born, forgot, expiry = string.match(ARGV[1], '^(%d+) (%a+) (%a+)')

-- A number above all before it, even after Redis forgets: a fence, a ticket or a rank.
-- It travels as text, because cjson would round its 16 digits.
local function stamp()
  local last = redis.call('HGET', KEYS[1], 'stamp') or 0
  local number = string.format('%.0f', math.max(last + 1, clock[1] * 1000000 + clock[2]))
  redis.call('HSET', KEYS[1], 'stamp', number)
  return number
end

-- A volatile-* policy evicts exactly the keys that have a TTL, so there the sweep deletes instead.
local function keep_until(key, ends)
  if expiry == 'ttl' then redis.call('PEXPIREAT', key, ends) else redis.call('PERSIST', key) end
end

-- A full server refuses only a script's first write, and PERSIST is one that it always takes.
local function write_even_if_full()
  redis.call('PERSIST', KEYS[1])
end
