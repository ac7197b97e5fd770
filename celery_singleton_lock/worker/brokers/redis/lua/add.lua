-- Writes a message that the worker has popped from its queue to `unacked`, as kombu would, adds the
-- worker's entry for it, and renews the worker's lease. `time` is when the message's visibility
-- timeout starts, and `field` is its value in `unacked`.
-- The arguments from ARGV[8] on are entries that the worker has acknowledged, which are removed.
local lease, entry, arrival, time, field, only_if_missing = unpack(ARGV, 2, 7)
local tag, _, _, delivery = unpack(cjson.decode(entry))

for i = 8, #ARGV do remove_entry(ARGV[i]) end

-- `only_if_missing` is set when a worker writes a message again after an outage. If the tag is still
-- there, either nothing was lost, or this worker was taken for dead and another holds the message.
-- If the tag is missing, this cannot tell a lost message from one that was given back, and so may
-- make a copy.
if only_if_missing == '1' and redis.call('HEXISTS', unacked, tag) == 1 then return end

redis.call('HSET', unacked, tag, field)
redis.call('ZADD', unacked_index, time, tag)
redis.call('HSET', latest_delivery, tag, delivery)
redis.call('ZADD', held, arrival, entry)
renew_lease(lease)
