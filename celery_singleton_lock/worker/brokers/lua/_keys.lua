-- The start of each script here. registry.py describes the keys.
local unacked, unacked_index, holders, held = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local holder = ARGV[1]

local function clock()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function stay_alive(lease)
  redis.call('ZADD', holders, string.format('%.0f', clock() + lease), holder)
end

-- Ends the hold on an entry. With `push`, the command that returns its message to the queue, it
-- returns whether there was one.
local function let_go(entry, push)
  -- Without the entry, this holder was taken for dead, and the tag may be another worker's by now.
  if redis.call('ZREM', held, entry) == 0 then return false end
  local tag, queue, tail = unpack(cjson.decode(entry))
  local field = push and redis.call('HGET', unacked, tag)
  -- The field is [message, exchange, routing key]. cjson would round the message's numbers.
  if field then redis.call(push, queue, field:sub(2, -tail - 1)) end
  redis.call('HDEL', unacked, tag)
  redis.call('ZREM', unacked_index, tag)
  return field
end
