-- lua_source.py puts this file at the start of every script but epoch.lua. Then come the files that the script's
-- include line names, and last the script itself. They are one Lua chunk, so they share their locals. A function of
-- an included file is only defined when a run first uses it, so it costs other runs nothing.
--   KEYS[1]  the epoch's key. Each script's header lists its other keys, which it takes with next_key()
--   ARGV[1]  the epoch's id as the client knows it
--   ARGV[2]  the script's arguments, as one JSON object. What is unset is left out
-- Times are milliseconds on the server's clock. A script replies with JSON, or with an empty string.
--
-- A reply can be lost, and the client then sends its request again. So every script is safe to run twice.

-- If the client's epoch is not the server's, Redis may have lost its keys. The script then changes nothing and
-- replies nil, at which the client runs epoch.lua and sends its request again. The exception is confirm.lua, whose
-- reply is usually not waited for: that request is then lost.
if redis.call('HGET', KEYS[1], 'id') ~= ARGV[1] then return false end

local args = cjson.decode(ARGV[2])
-- Who asks for locks, and the message that the request is about. Either is nil in a script that has none.
-- holder.py and message.py define their fields. A field `call`, there and in stored tables, is a message's name,
-- which its copies share and its retries do not.
local holder, message = args.holder, args.message

-- testing/fake_store.py puts its own clock in place of this call, which it finds by its exact text.
local clock = redis.call('TIME')
local now_micros = clock[1] * 1000000 + clock[2]
local now = math.floor(now_micros / 1000)
-- The parts of the epoch's id, which epoch.lua defines:
--   epoch_start  when the epoch began, as text. Stored tables name their epoch by it
--   epoch_kind   'forgot' if Redis may have lost locks at that time; 'fresh' if it seemed to be a new server
--   expiry_mode  'ttl' if Redis expires the keys; 'sweep' if they have no TTL, and sweep.lua deletes them
local epoch_start, epoch_kind, expiry_mode = string.match(ARGV[1], '^(%d+) (%a+) (%a+)')

local keys_taken = 1
-- Returns the first of KEYS that the script has not taken yet, or nil after the last. So a script must take
-- its keys in the order in which store.py or admin.py lists them.
local function next_key()
  keys_taken = keys_taken + 1
  return KEYS[keys_taken]
end

-- Formats a whole number as text. Fences, ticket numbers, ranks and times in microseconds have 16 digits.
-- cjson would round them to 14, so they are stored and sent as text.
local function digits(number)
  return string.format('%.0f', number)
end

-- Whether a value that was read from a key is a number that the scripts could have written: a whole one, as
-- PEXPIREAT takes no other, of at most 14 digits, as cjson keeps no more. If not, the key is damaged.
local function is_storable_number(value)
  return type(value) == 'number' and value % 1 == 0 and math.abs(value) < 1e14
end

-- Draws a fence, a rank, a ticket or order number, or the time of a call or a cancel, as text, from the one counter
-- in the epoch's field `stamp`. Each is at least the time in microseconds, so it is above all earlier ones even if
-- Redis has lost the counter.
local function next_number()
  local last = redis.call('HGET', KEYS[1], 'stamp') or 0
  local number = digits(math.max(last + 1, now_micros))
  redis.call('HSET', KEYS[1], 'stamp', number)
  return number
end

-- Has Redis expire a key at the time `ends`. In the mode 'sweep' it removes the key's TTL instead, because
-- a volatile-* eviction policy evicts exactly the keys that have one. sweep.lua then deletes the key.
local function keep_until(key, ends)
  if expiry_mode == 'ttl' then redis.call('PEXPIREAT', key, ends) else redis.call('PERSIST', key) end
end

-- Lets the script write although Redis is at maxmemory. A full server refuses a write only if it is the
-- script's first, and it never refuses this PERSIST, which changes nothing. Scripts that renew or end work
-- call this first, so that running jobs can finish on a full server. Scripts that begin work do not.
local function write_even_if_full()
  redis.call('PERSIST', KEYS[1])
end
