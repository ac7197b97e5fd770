-- The start of every script in this folder. registry.py describes the keys and what an entry is.
--   KEYS[1], KEYS[2]  kombu's hash of unacknowledged messages, and its index of their fetch times
--   KEYS[3]           unacked.holders: the end of each worker's lease
--   KEYS[4]           unacked.latest: the id of each message's latest delivery
--   KEYS[5]           unacked.held.<worker>: that worker's entries
--   ARGV[1]           the worker whose entries the script works on: the caller, or a dead worker
local unacked, unacked_index, leases, latest_delivery, held = unpack(KEYS, 1, 5)
local worker = ARGV[1]

-- A server at its `maxmemory` refuses a write that needs memory, unless the script has already
-- written. PERSIST counts as a write, needs no memory, and changes nothing on this key. It lets
-- these scripts run on a full server, where a refusal would lose a message and save almost nothing.
redis.call('PERSIST', leases)

-- The server's time in milliseconds. Workers' leases are measured by it. The fetch times in kombu's
-- index are not: those are in seconds of a worker's own clock.
local function clock()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- Makes the worker's lease end `lease` milliseconds from now. This lease covers the worker's
-- messages, and has nothing to do with the leases of its locks. add.lua and find_overdue.lua call
-- it. Once it has run out, another worker gives those messages back.
local function renew_lease(lease)
  redis.call('ZADD', leases, string.format('%.0f', clock() + lease), worker)
end

-- Removes one of the worker's entries, and its message from `unacked`. `push` is RPUSH to put the
-- message at the front of its queue, LPUSH for the back, or nil to delete it. Returns a true value
-- if it was put back.
local function remove_entry(entry, push)
  -- The entry is missing if this write is a repeat, or if another worker took this one for dead and
  -- gave its message back. Then the message is no longer this worker's to remove.
  if redis.call('ZREM', held, entry) == 0 then return false end

  -- A message keeps its tag when it is delivered again, and its field in `unacked` then belongs to
  -- the later delivery. An entry that release 0.2.0 wrote has no delivery id to compare.
  local tag, queue, tail, delivery = unpack(cjson.decode(entry))
  local latest = redis.call('HGET', latest_delivery, tag)
  if delivery and latest and latest ~= delivery then return false end

  local field = push and redis.call('HGET', unacked, tag)
  -- The field is the JSON list [message, exchange, routing key], and `tail` is the number of bytes
  -- after the message. The message is cut out as text, because cjson would round its numbers.
  -- `Registry._write_entry` stored it with `redelivered` already set.
  if field then redis.call(push, queue, field:sub(2, -tail - 1)) end
  redis.call('HDEL', unacked, tag)
  redis.call('HDEL', latest_delivery, tag)
  redis.call('ZREM', unacked_index, tag)
  return field
end
