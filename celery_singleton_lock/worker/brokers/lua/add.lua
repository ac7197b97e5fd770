-- Files a message that the holder has popped from its queue.
-- The arguments from ARGV[8] on are entries that the holder has acknowledged.
local lease, entry, arrival, time, field, only_if_missing = unpack(ARGV, 2, 7)
local tag, _, _, delivery = unpack(cjson.decode(entry))

for i = 8, #ARGV do remove_entry(ARGV[i]) end

-- If the tag is there, this worker still has it, or was taken for dead and another has.
if only_if_missing == '1' and redis.call('HEXISTS', unacked, tag) == 1 then return end

redis.call('HSET', unacked, tag, field)
redis.call('ZADD', unacked_index, time, tag)
redis.call('HSET', latest_delivery, tag, delivery)
redis.call('ZADD', held, arrival, entry)
renew_lease(lease)
