-- Opens every script but epoch.lua.
--   KEYS[1]  the epoch. Each script's header lists its other keys, which it takes with next_key()
--   ARGV[1]  the epoch's id as the client knows it
--   ARGV[2]  the script's arguments, as one JSON object. What is unset is left out
-- Times are milliseconds on the server's clock. The reply is JSON or empty; nil if the epoch has changed.

if redis.call('HGET', KEYS[1], 'id') ~= ARGV[1] then return false end

local args = cjson.decode(ARGV[2])
-- The two things that scripts are about. holder.py and message.py define their fields.
local holder, message = args.holder, args.message

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local born, past, expiry = string.match(ARGV[1], '^(%d+) (%a+) (%a+)') -- see epoch.lua

local keys_taken = 1
local function next_key()
  keys_taken = keys_taken + 1
  return KEYS[keys_taken]
end

-- Fences, ticket numbers and ranks have 16 digits. They travel as text, because cjson would round them.
local function digits(number)
  return string.format('%.0f', number)
end

-- Whether it can be stored as a number. cjson keeps 14 digits, and Redis takes only whole times.
local function is_number(value)
  return type(value) == 'number' and value % 1 == 0 and math.abs(value) < 1e14
end

-- A number above all before it, even after Redis forgets: it is at least the time in microseconds.
local function next_number()
  local last = redis.call('HGET', KEYS[1], 'stamp') or 0
  local number = digits(math.max(last + 1, clock[1] * 1000000 + clock[2]))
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
