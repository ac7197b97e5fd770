-- Opens every script here. registry.py describes the keys.
local unacked, unacked_index, holders, latest_delivery, held = unpack(KEYS, 1, 5)
local holder = ARGV[1]

-- A full server refuses a write that needs memory, unless the script has already written. PERSIST
-- needs none, and changes nothing here. These scripts only move messages or keep track of them, so
-- a refusal would lose a message and save next to no memory.
redis.call('PERSIST', holders)

local function clock()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function renew_lease(lease)
  redis.call('ZADD', holders, string.format('%.0f', clock() + lease), holder)
end

-- Removes one of the holder's entries, and its message from `unacked`. `push` is the command that
-- returns the message to its queue, if it is to go back. Returns whether it went back.
local function remove_entry(entry, push)
  -- Without the entry, this holder was taken for dead, and its message has been given back.
  if redis.call('ZREM', held, entry) == 0 then return false end

  -- A message keeps its tag when it is delivered again, and the field then belongs to the later
  -- delivery. An entry that release 0.2.0 wrote does not name its delivery.
  local tag, queue, tail, delivery = unpack(cjson.decode(entry))
  local latest = redis.call('HGET', latest_delivery, tag)
  if delivery and latest and latest ~= delivery then return false end

  local field = push and redis.call('HGET', unacked, tag)
  -- The field is [message, exchange, routing key]. cjson would round the message's numbers.
  if field then redis.call(push, queue, field:sub(2, -tail - 1)) end
  redis.call('HDEL', unacked, tag)
  redis.call('HDEL', latest_delivery, tag)
  redis.call('ZREM', unacked_index, tag)
  return field
end
